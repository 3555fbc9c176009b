"""Rebuilding a Runner's parts from a rescaled config."""
