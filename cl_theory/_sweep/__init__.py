"""Many runs at once: seeds times a grid."""
