"""CTranslate2's model folders, as subjects."""

from redkey_properties.adapters.ctranslate2_folder.subject import from_ctranslate2

__all__ = ["from_ctranslate2"]
