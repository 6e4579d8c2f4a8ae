"""Plan from a bundle, without PyTorch."""
