"""Sphinx's settings for `make docs`.

The source folder is the repository's root, so that one relative link works both there and on the site.
"""

import dataclasses
import os
import re
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[2]))

project = html_title = "rankwise"
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
root_doc = "docs/index"
include_patterns = ["*.md", "docs/*.md"]

html_theme = "furo"
html_extra_path = ["index.html"]
html_show_copyright = html_copy_source = False
myst_heading_anchors = 4  # the same anchors as in the repository
highlight_language = "python"

default_role = "literal"  # docstrings quote code with single backticks
add_module_names = False
toc_object_entries_show_parents = "hide"
autodoc_member_order = "bysource"
autodoc_typehints = "description"
autodoc_typehints_description_target = "documented_params"
autodoc_inherit_docstrings = False
autodoc_preserve_defaults = True
napoleon_use_ivar = True
python_use_unqualified_type_names = True

FOR_ADAPTERS = ("hear_sigterm", "learn_loss_unit", "weights_digest")  # methods that users have no need to call


def add_navigation(app, page, source):
    """Makes the sidebar from the headings and the lists of links in docs/index.md, so that there is one list."""
    if page != root_doc:
        return
    for title, body in re.findall(r"^## (.*)\n((?:(?!## ).*\n)*)", source[0], re.MULTILINE):
        links = re.findall(r"^- \[(.*?)\]\((.*?)\.md\)", body, re.MULTILINE)
        entries = "".join(f"{name} </{os.path.normpath(f'docs/{path}')}>\n" for name, path in links)
        source[0] += f"\n```{{toctree}}\n:hidden:\n:caption: {title}\n\n{entries}```\n"


def unlink_folders(app, page, source):
    """A link to another file of the repository becomes a download, but the site has no way to show a folder."""
    folder = Path(app.srcdir, page).parent
    source[0] = re.sub(
        r"\[([^]]*)\]\(([\w./-]+)\)", lambda link: link[1] if (folder / link[2]).is_dir() else link[0], source[0]
    )


def show_examples_as_code(app, kind, name, member, options, lines):
    """An example with no prompts would be read as prose."""
    for number, line in enumerate(lines[:-1]):
        if line == "Example:" and not lines[number + 1].lstrip().startswith(">>>"):
            lines[number : number + 1] = [".. rubric:: Example", "", "::", ""]
            return


def describe_fields(app, kind, name, member, options, lines):
    """Arguments for a parser are described in their fields' help, which the command line shows too."""
    for field in dataclasses.fields(member) if dataclasses.is_dataclass(member) else ():
        if "help" in field.metadata:
            lines.append(f":param {field.name}: {field.metadata['help']}")


def skip_member(app, kind, name, member, skip, options):
    """Leaves out hooks, and the core's names where an adapter offers them again."""
    import rankwise.api

    is_repeated = kind == "module" and app.env.docname != "docs/api-core" and name in rankwise.api.__all__
    return True if is_repeated or name.startswith(("on_", "before_")) or name in FOR_ADAPTERS else None


def setup(app):
    app.connect("source-read", add_navigation)
    app.connect("source-read", unlink_folders)
    app.connect("autodoc-process-docstring", show_examples_as_code, priority=400)  # before napoleon
    app.connect("autodoc-process-docstring", describe_fields, priority=600)
    app.connect("autodoc-skip-member", skip_member)
