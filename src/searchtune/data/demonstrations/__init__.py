"""Generating SFT demonstrations with a scripted teacher or a teacher model."""
