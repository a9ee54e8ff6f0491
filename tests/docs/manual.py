"""The code in the manual: its blocks, and its spans within sentences."""

from dataclasses import dataclass

from markdown_it import MarkdownIt

from tools.docs import ROOT

_MARKDOWN = MarkdownIt("commonmark").enable("table")
PAGES = {
    path: _MARKDOWN.parse(path.read_text(encoding="utf-8"))
    for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
}
# Blocks that are no code, by page and first word. Any other without a language is taken for shell.
NOT_CODE = {
    ("architecture.md", "cli"): "diagram",
    ("architecture.md", "cohort"): "pseudocode",
    ("learner.md", "on_fit_begin"): "diagram",
}
# Their blocks depend on one another, so test_tutorials.py runs them, in order.
FOLLOWED = ("tutorial-simulating.md", "tutorial-comparing.md", "tutorial-deploying.md")


@dataclass(frozen=True)
class Code:
    page: str
    line: int
    language: str
    text: str

    def __str__(self):
        return f"{self.page}:{self.line}"


def _block(page, token):
    language = token.info.strip()
    if language in ("", "text", "bash"):
        language = NOT_CODE.get((page, token.content.split()[0]), "sh")
    return Code(page, token.map[0] + 1, language, token.content)


BLOCKS = [
    _block(path.name, token)
    for path, tokens in PAGES.items()
    for token in tokens
    if token.type in ("fence", "code_block")
]
SPANS = [
    Code(path.name, token.map[0] + 1, "", child.content)
    for path, tokens in PAGES.items()
    for token in tokens
    for child in token.children or ()
    if child.type == "code_inline"
]


def blocks(language, page=None):
    """Those that can be tested on their own."""
    alone = (b for b in BLOCKS if b.page not in FOLLOWED)
    return [b for b in alone if b.language == language and page in (None, b.page)]
