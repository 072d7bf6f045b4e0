"""Language models against transformers and peft."""

import shutil

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import safetensors.numpy
from commands import finish, start
from tiny import SETTINGS, TEMPLATE, TOKENS, edit_config, log_chances, opened, saved

import cl_theory as cl
from cl_theory.models._language import files, logits

KEY = jax.random.key(0)


@pytest.fixture(autouse=True)
def peers(needs):
    needs("peft")


@pytest.fixture(scope="module")
def gpt2(tmp_path_factory):
    pytest.importorskip("transformers")
    return saved("gpt2", tmp_path_factory.mktemp("gpt2"))


def ours(model, params, tokens=TOKENS):
    from scipy.special import log_softmax

    return log_softmax(np.asarray(model.logits(params, tokens)), axis=-1)


def moved(model):
    rng = np.random.default_rng(0)
    like = jax.eval_shape(model.init, KEY)
    return {name: 0.1 * rng.standard_normal(leaf.shape, np.float32) for name, leaf in like.items()}


@pytest.mark.parametrize("family", SETTINGS)
def test_a_family_agrees_with_transformers_before_tuning_and_after_saving(family, tmp_path):
    import peft

    # One comes in bfloat16 and in several files, as large models do.
    options = {"dtype": "bfloat16", "max_shard_size": "10KB"} if family == "qwen3" else {}
    model = cl.models.pretrained(folder := saved(family, tmp_path / "base", **options), lora=2, lora_alpha=3)
    untuned = {name: leaf * name.endswith("a") for name, leaf in moved(model).items()}
    np.testing.assert_allclose(ours(model, untuned), log_chances(opened(folder)), atol=1e-4)
    model.save(moved(model), tmp_path / "tuned")
    tuned = ours(model, moved(model))
    assert np.abs(tuned - ours(model, untuned)).max() > 0.05
    np.testing.assert_allclose(tuned, log_chances(opened(tmp_path / "tuned")), atol=1e-4)
    adapted = peft.PeftModel.from_pretrained(opened(folder), tmp_path / "tuned" / "adapter")
    np.testing.assert_allclose(tuned, log_chances(adapted.eval()), atol=1e-4)


@pytest.mark.hub
@pytest.mark.slow
@pytest.mark.parametrize("name", ["distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M"])
def test_a_real_model_and_its_tokenizer_agree_with_transformers(name):
    import transformers

    model, text = cl.models.pretrained(name, lora=8), "Janet’s ducks lay 16 eggs a day.\n  Wie viele übrig?"
    tokens = model.encode(text)[None]
    assert tokens[0].tolist() == transformers.AutoTokenizer.from_pretrained(name)(text).input_ids
    gap = np.abs(ours(model, model.init(KEY), tokens) - log_chances(opened(name), tokens)).max()
    print(name, gap)
    assert gap < 1e-3


def test_a_tuned_models_test_loss_is_transformers_on_the_answers_alone(gpt2, tmp_path):
    """Several documents share each row, and transformers sees them one at a time."""
    model = cl.models.pretrained(gpt2)
    records = [{"q": f"{n}+{n}?", "a": str(2 * n)} for n in range(30)]
    task = cl.tasks.Text(records[:20], model, 32, field="a", prompt="q", test=records[20:])
    result = cl.run(cl.Curriculum([cl.Stage(task)]), KEY, cl.Descent(optax.adam(0.01), 5, batch_size=2))
    model.save(result.params, tmp_path)
    theirs, losses = opened(tmp_path), []
    for record in records[20:]:
        tokens = [*f"{record['q']}\n{record['a']}".encode(), 256]
        chances = log_chances(theirs, [tokens])[0]
        losses += [-chances[i - 1, tokens[i]] for i in range(len(record["q"]) + 1, len(tokens))]
    assert len(task.test["tokens"]) == 4
    assert result.risk[0] == pytest.approx(np.mean(losses), abs=1e-4)
    assert result.risk[0] < 5.5 < result.risk[0] + result.anchor_distance[0]
    np.testing.assert_array_equal(result.init["norm.weight"], model.base["norm.weight"])


def test_a_model_of_bytes_opens_in_transformers_with_its_tokenizer(tmp_path):
    import transformers

    model, text = cl.models.byte_model(16), "Größe\t€ \xad\x7f 1\n"
    model.save(params := moved(model), tmp_path)
    np.testing.assert_allclose(ours(model, params), log_chances(opened(tmp_path)), atol=1e-4)
    assert transformers.AutoTokenizer.from_pretrained(tmp_path)(text).input_ids == list(text.encode())


@pytest.mark.parametrize("frozen", [True, False])
def test_the_loss_in_chunks_has_the_plain_losss_first_and_second_derivatives(frozen, monkeypatch):
    monkeypatch.setattr(logits, "_CHUNK_ENTRIES", 40)
    rng = np.random.default_rng(0)
    states, head, labels = rng.normal(size=(14, 3)), rng.normal(size=(9, 3)), rng.integers(9, size=14)
    scored = jnp.array(rng.random(14) < 0.5)

    def derivatives(losses):
        slope = jax.value_and_grad(lambda states: jnp.sum(losses(states) ** 2))
        return jax.jit(lambda x: (slope(x), jax.grad(lambda x: jnp.sum(slope(x)[1] ** 2))(x)))(states)

    found = derivatives(lambda x: logits.token_losses(x, jnp.array(head), jnp.array(labels), scored, frozen))
    plain = derivatives(
        lambda x: optax.softmax_cross_entropy_with_integer_labels(x @ head.T, labels) * scored
    )
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-3, atol=1e-4), found, plain)


@pytest.mark.parametrize("twice", [False, True])
def test_a_gradient_never_holds_a_batchs_logits(twice):
    states, head = jax.ShapeDtypeStruct((2048, 8), "f4"), jax.ShapeDtypeStruct((50_257, 8), "f4")

    def loss(states, head):
        return logits.token_losses(states, head, jnp.zeros(2048, int), states[:, 0] > 0, twice).sum()

    def slope(states, head):
        return jnp.sum(jax.grad(loss)(states, head) ** 2)

    memory = (
        jax.jit(jax.grad(slope if twice else loss, (0, 1))).lower(states, head).compile().memory_analysis()
    )
    assert memory.temp_size_in_bytes < 2048 * 50_257 * 4 / 2


@pytest.mark.slow
def test_remat_and_micro_batches_change_no_gradient_and_bfloat16_little(gpt2):
    rows = {"tokens": np.resize(TOKENS, (3, 12)), "flags": np.ones((3, 12), np.uint8)}

    def gradient(**options):
        model = cl.models.pretrained(gpt2, lora=2, **options)
        found = jax.jit(jax.grad(lambda w: model._transformer.loss(w, rows, None, model.base)[0].sum()))(
            moved(model)
        )
        return np.concatenate(list(map(np.ravel, found.values())))

    plain = gradient()
    np.testing.assert_allclose(gradient(remat=True, micro_batch=2), plain, atol=1e-4)
    assert 0 < np.linalg.norm(gradient(dtype="bfloat16") - plain) < 0.1 * np.linalg.norm(plain)


ON_A_MESH = """
import sys, jax, optax, cl_theory as cl
for mesh in (None, jax.make_mesh((2,), ("model",))):
    model = cl.models.pretrained(sys.argv[1], mesh=mesh)
    stage = cl.Stage(cl.tasks.Text([f"{n} and {n}" for n in range(20)], model, 16))
    result = cl.train(cl.Curriculum([stage]), jax.random.key(0), cl.Descent(optax.adam(0.01), 3,
        batch_size=2)).result
    print(result.risk[0], result.params["layers.up.weight"].addressable_shards[0].data.size)
"""


@pytest.mark.slow
def test_a_model_on_a_mesh_stays_cut_and_trains_alike(gpt2, tmp_path):
    process = start(ON_A_MESH, gpt2, JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES=2, XDG_CACHE_HOME=tmp_path)
    risk, size, sharded_risk, sharded_size = map(float, finish(process)[0].split())
    assert (sharded_risk, sharded_size) == (pytest.approx(risk, abs=1e-4), size / 2)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "t5"}, "'t5', which is not implemented"),
        ({"auto_map": {"AutoModel": "own.Model"}}, "auto_map"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx"),
        ({"activation_function": "mish"}, "mish"),
        ({"architectures": ["GPT2ForSequenceClassification"]}, "SequenceClassification"),
        (
            SETTINGS["qwen2"]
            | {"model_type": "qwen2", "max_position_embeddings": 9, "rope_scaling": {"type": "yarn"}},
            "yarn",
        ),
        ({"n_layer": 1}, "h.1.* not implemented"),
        ({"n_layer": 3}, "lack transformer.h.2"),
        ({"n_embd": 32}, "does not describe"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(gpt2, tmp_path, changes, message):
    edit_config(folder := shutil.copytree(gpt2, tmp_path / "model"), **changes)
    with pytest.raises(ValueError, match=message):
        cl.models.pretrained(folder)


def test_pickled_or_damaged_weights_and_a_missing_model_are_refused(gpt2, tmp_path):
    weights = shutil.copytree(gpt2, tmp_path / "model") / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    with pytest.raises(ValueError, match="is damaged"):
        cl.models.pretrained(weights.parent)
    weights.rename(weights.with_name("pytorch_model.bin"))
    with pytest.raises(ValueError, match="could run code"):
        cl.models.pretrained(weights.parent)
    with pytest.raises(ValueError, match="It is no folder"):
        cl.models.pretrained(tmp_path / "nowhere")


def test_a_failed_save_leaves_the_earlier_model_and_the_base_is_never_replaced(gpt2, tmp_path, monkeypatch):
    model = cl.models.pretrained(gpt2, lora=2)
    model.save(moved(model), tmp_path)
    before = {path: path.read_bytes() for path in tmp_path.rglob("*.*")}

    def full(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(files, "_write_adapter", full)
    with pytest.raises(ValueError, match="No space left"):
        model.save({name: 2 * leaf for name, leaf in moved(model).items()}, tmp_path)
    assert {path: path.read_bytes() for path in tmp_path.rglob("*.*")} == before
    with pytest.raises(ValueError, match="the pretrained model itself"):
        model.save(moved(model), gpt2)


def test_only_the_assistant_is_scored_under_the_models_own_template(gpt2):
    import transformers
    from tiny import scored

    def chat(n):
        turns = {"system": "a", "user": f"a {n}", "assistant": f" a{n} "}
        return [
            {"role": role, "content": text}
            for role, text in [*turns.items(), ("user", "a"), ("assistant", "a")]
        ]

    task = cl.tasks.Text(
        [{"messages": chat(1)}], cl.models.pretrained(gpt2), 96, test=[{"messages": chat(2)}]
    )
    assert scored(task.train) == "a1|a|"
    theirs = transformers.PreTrainedTokenizerFast.from_pretrained(gpt2).apply_chat_template(chat(1))[
        "input_ids"
    ]
    assert task.train["tokens"][0, : len(theirs)].tolist() == theirs


def test_a_chat_template_cannot_reach_python(gpt2, tmp_path):
    folder = shutil.copytree(gpt2, tmp_path / "model")
    (folder / "chat_template.jinja").write_text("{{ messages.__class__.__mro__[1].__subclasses__() }}")
    with pytest.raises(ValueError, match="unsafe"):
        cl.tasks.Text([{"messages": [{"role": "assistant", "content": "a"}]}], cl.models.pretrained(folder))


def test_a_spaced_end_is_scored_and_a_saved_model_keeps_no_template_of_another(gpt2, tmp_path):
    from tiny import scored

    folder = shutil.copytree(gpt2, tmp_path / "model")
    (folder / "chat_template.jinja").write_text(
        "{% if tools is not none %}x{% endif %}"
        "{% for m in messages %}>{{ m.content }} {{ eos_token }}{% endfor %}"
    )
    messages = [{"role": "user", "content": "q"}, {"role": "assistant", "content": "a"}]
    task = cl.tasks.Text([{"messages": messages}], cl.models.pretrained(folder), 16, held_out=0)
    assert (task.text(0)[0], scored(task.train)) == (">", "a |")
    (other := cl.models.byte_model(16)).save(moved(other), folder)
    assert not (folder / "chat_template.jinja").exists()


def test_a_head_that_is_called_tied_but_differs_is_refused(tmp_path):
    folder = saved("gpt2", tmp_path)
    tensors = safetensors.numpy.load_file(path := folder / "model.safetensors")
    safetensors.numpy.save_file(tensors | {"lm_head.weight": tensors["transformer.wte.weight"] + 0}, path)
    assert cl.models.pretrained(folder).base
    safetensors.numpy.save_file(tensors | {"lm_head.weight": tensors["transformer.wte.weight"] + 1}, path)
    with pytest.raises(ValueError, match="tie_word_embeddings"):
        cl.models.pretrained(folder)


def test_a_model_that_cannot_fit_is_refused_before_its_weights_are_read(gpt2, tmp_path):
    shutil.copy(gpt2 / "config.json", tmp_path)
    edit_config(tmp_path, n_embd=65536, n_layer=200)
    with pytest.raises(ValueError, match=r"weights take [\d,.]+ GB"):
        cl.models.pretrained(tmp_path)


def test_a_template_that_leaves_text_out_is_noted(gpt2, tmp_path):
    shutil.copytree(gpt2, tmp_path, dirs_exist_ok=True)
    (tmp_path / "chat_template.jinja").write_text(TEMPLATE.replace("| trim", ".split('!')[-1]"))
    chats = [{"messages": [{"role": "assistant", "content": each}]} for each in ("hm!one", "two", "three")]
    (note,) = cl.tasks.Text(chats, cl.models.pretrained(tmp_path), 32).notes
    assert note.endswith("such as reasoning, in 1 record.")
