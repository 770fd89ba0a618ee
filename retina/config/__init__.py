"""The training configuration: the user's request, how files and overrides become one, and its resolved form."""

from retina.config.loading import list_presets, load_config
from retina.config.resolved import ResolvedConfig
from retina.config.schema import Config

__all__ = ["Config", "ResolvedConfig", "list_presets", "load_config"]
