"""The only code that touches the private attributes of mmengine."""
