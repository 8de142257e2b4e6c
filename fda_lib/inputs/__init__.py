"""Validation, alignment and flattening of labelled inputs."""
