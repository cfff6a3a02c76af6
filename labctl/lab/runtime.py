"""Puts this very labctl on the share, where pods run it from a stock Python image."""

from pathlib import PurePosixPath

from labctl.kube.share import Share
from labctl.lab.cluster import Cluster, code_folder, environment_folder
from labctl.system import bundle

# An image that already holds the libraries leaves pip nothing to download.
_INSTALL = """
environment=$1 constraints=$2; shift 2
mkdir -p "$environment" && exec 9>"$environment/.lock" && flock 9 || exit
[ ! -e "$environment/.installed" ] || exit 0
python3 -m venv --system-site-packages "$environment" &&
"$environment/bin/python" -m pip install --quiet --no-cache-dir --constraint "$constraints" "$@" &&
touch "$environment/.installed"
"""


def ready_marker(cluster: Cluster) -> PurePosixPath:
    """The file that says that this code has run with these libraries."""
    return code_folder() / f".runs-in-{environment_folder(cluster.lab).name}"


def install(cluster: Cluster, share: Share) -> None:
    """Each version has folders of its own, so benchmarks that are under way keep the one they began with."""
    code, environment = code_folder(), environment_folder(cluster.lab)
    if share.has(ready := ready_marker(cluster)):
        return
    share.put(code, bundle.files())
    if not share.has(environment / ".installed"):
        cluster.say("Installing labctl's libraries on the share")
        what = "install labctl's libraries (set mirrors.pypi, or pass an --image that holds them)"
        share.shell(what, _INSTALL, environment, code / "labctl/bundled/constraints.txt", *bundle.requirements())
    what = "run labctl in a pod (mirrors.conda names another source of helm)"
    share.shell(what, '"$1/bin/python" -m labctl step prepare && touch "$2"', environment, ready)
