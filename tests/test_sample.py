from commands import ROOT


def test_the_sample_for_an_accelerator_names_real_tests_from_every_folder():
    named = [line.split("::") for line in (ROOT / "tests/sample.txt").read_text().splitlines()]
    assert [name for path, name in named if f"def {name}(" not in (ROOT / path).read_text("utf-8")] == []
    assert {(ROOT / path).parent for path, _ in named} == {p.parent for p in ROOT.glob("tests/*/test_*.py")}
