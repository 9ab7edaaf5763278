"""Makes a picture that links to its own file open at full size, as it does in a repository browser.

MyST would make such a link a download.
"""

from pathlib import PurePosixPath

from docutils import nodes
from sphinx import addnodes
from sphinx.application import Sphinx


def _open_in_browser(app: Sphinx, doctree: nodes.document, page: str) -> None:
    for download in list(doctree.findall(addnodes.download_reference)):
        for image in download.findall(nodes.image):
            copy = "../" * page.count("/") + f"_images/{PurePosixPath(image['uri']).name}"
            download.replace_self(nodes.reference("", "", image.deepcopy(), refuri=copy))


def setup(app: Sphinx) -> dict[str, bool]:
    app.connect("doctree-resolved", _open_in_browser)
    return {"parallel_read_safe": True}
