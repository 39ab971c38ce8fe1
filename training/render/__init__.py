"""A seeded scene renderer with exact visible and amodal masks. See docs/scenes.md."""
