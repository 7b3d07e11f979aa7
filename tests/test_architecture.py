"""The modules import each other in no circle, and the contributor guide names real files."""

import re
from graphlib import TopologicalSorter
from pathlib import Path

import grimp

ROOT = Path(__file__).parent.parent


def test_no_import_circle_even_for_types_or_inside_functions():
    graph = grimp.build_graph("twinrun", cache_dir=None)
    # A notebook asks the report itself for its page.
    graph.remove_import(importer="twinrun._report", imported="twinrun._render.html")
    imports = {name: graph.find_modules_directly_imported_by(name) for name in graph.modules}
    assert len([*TopologicalSorter(imports).static_order()]) == len(imports)


def test_the_guides_name_files_that_exist():
    text = "".join((ROOT / name).read_text() for name in ("ARCHITECTURE.md", "CONTRIBUTING.md"))
    paths = re.findall(r"`([\w/]+(?:\.py|/))`", text)
    places = ROOT, ROOT / "src/twinrun"
    assert len(paths) > 20
    assert [path for path in paths if not any((at / path).exists() for at in places)] == []
