"""MkDocs' hook. The site keeps the repository's own layout, so that every link works in both."""

from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

_ROOT = Path(__file__).parent.parent
_PATTERNS = ("*.md", "LICENSE", "CITATION.cff", "Dockerfile", "deploy/*", "docs/**/*.*", "bundles/*/docs/*")


def on_files(files: Files, config: MkDocsConfig) -> Files:
    paths = sorted(path.relative_to(_ROOT).as_posix() for pattern in _PATTERNS for path in _ROOT.glob(pattern))
    of_theme = [file for file in files if file.src_dir != config.docs_dir]
    return Files([*of_theme, *(File(path, str(_ROOT), config.site_dir, config.use_directory_urls) for path in paths)])
