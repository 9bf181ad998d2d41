"""The two backends. The eager one needs PyTorch, so it is imported only when it is selected."""
