from tests.models.conftest import float64_logits, float64_losses, folder, tensors  # noqa: F401
