"""Installs the running version of labctl on the share, where pods run it with a stock Python image."""

from pathlib import PurePosixPath

from labctl.kube.share import ShareClient
from labctl.lab.cluster import Cluster, code_folder, environment_folder
from labctl.system import bundle

# If the image already has the libraries, pip downloads nothing.
_INSTALL = """
environment=$1 constraints=$2; shift 2
mkdir -p "$environment" && exec 9>"$environment/.lock" && flock 9 || exit
[ ! -e "$environment/.installed" ] || exit 0
python3 -m venv --system-site-packages "$environment" &&
"$environment/bin/python" -m pip install --quiet --no-cache-dir --constraint "$constraints" "$@" &&
touch "$environment/.installed"
"""


def ready_marker(cluster: Cluster) -> PurePosixPath:
    """A file that exists once this code has run successfully with these libraries."""
    return code_folder() / f".runs-in-{environment_folder(cluster.lab).name}"


def install(cluster: Cluster, share: ShareClient) -> None:
    """Each version has its own folders, so running benchmarks keep the version that they started with."""
    code, environment = code_folder(), environment_folder(cluster.lab)
    if share.exists(ready := ready_marker(cluster)):
        return
    share.put(code, bundle.files())
    if not share.exists(environment / ".installed"):
        cluster.say("Installing labctl's libraries on the share")
        action = "install labctl's libraries (set mirrors.pypi, or pass an --image that has them)"
        share.shell(action, _INSTALL, environment, code / "labctl/bundled/constraints.txt", *bundle.requirements())
    action = "run labctl in a pod (to install helm from another source, set mirrors.conda)"
    share.shell(action, '"$1/bin/python" -m labctl step prepare && touch "$2"', environment, ready)
