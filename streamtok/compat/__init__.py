"""What is kept only so that states of older versions resume onto the same rows."""
