"""Settings: their declaration, validation, presets, resolution and TOML form."""

from td3.config.schema import SETTINGS, Config

__all__ = ["SETTINGS", "Config"]
