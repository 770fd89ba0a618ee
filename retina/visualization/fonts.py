"""Finding a font that can render a class name."""

from functools import lru_cache

from PIL import ImageFont

Font = ImageFont.FreeTypeFont | ImageFont.ImageFont


@lru_cache(maxsize=1024)
def find_font_file(text: str) -> str | None:
    """The path of an installed font with a glyph for every character of `text`, if there is one."""
    from matplotlib import font_manager, ft2font  # slow to import, and ASCII names don't need it

    fonts = [font for font in font_manager.fontManager.ttflist if "Last Resort" not in font.name]
    fonts.sort(key=lambda font: (font.style != "normal", font.weight != 400, "Sans" not in font.name, font.name))
    for path in dict.fromkeys(font.fname for font in fonts):
        face = ft2font.FT2Font(path)
        if face.scalable and all(face.get_char_index(ord(character)) for character in text):
            return path
    return None


def get_legible_text(class_name: str, class_index: int) -> str:
    """`class_name`; or `class N`, with `class_index`, if no installed font can render it."""
    return class_name if class_name.isascii() or find_font_file(class_name) else f"class {class_index}"


@lru_cache(maxsize=256)
def load_font(text: str, font_size: int) -> Font:
    """A font of `font_size` pixels that can render `text`, or else Pillow's default."""
    path = None if text.isascii() else find_font_file(text)
    return ImageFont.truetype(path, font_size) if path else ImageFont.load_default(font_size)
