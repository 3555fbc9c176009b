"""What several features need of mmengine."""
