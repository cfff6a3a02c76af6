#!/bin/sh
# Short names for the lab's stages. Further arguments go to labctl.
set -eu

usage() {
	cat <<'END'
Usage: ./infra-install.sh VERB [labctl's options, such as --yes or --lab FILE]

  all           everything below except clear, in order
  terraform     the cloud's network, cluster and share
  system        roles, the share's claim, labctl, monitoring and the GPU operator
  jupyterlab    JupyterLab
  argoworkflow  Argo Workflows, its templates and the operator
  vllm          the vLLM stack's chart, the hub token and the weights cache
  clear         download the results, then remove the lab
  help          this text

It reads ./lab.yaml, which `labctl init` writes, and ./.envrc if there is one.
END
}

verb=${1:-help}
[ $# -eq 0 ] || shift
case $verb in
all) set -- up "$@" ;;
terraform) set -- up --stage terraform "$@" ;;
system) set -- up --stage base,storage,labctl,monitoring,gpu-operator "$@" ;;
jupyterlab) set -- up --stage jupyter "$@" ;;
argoworkflow) set -- up --stage argo,operator "$@" ;;
vllm) set -- up --stage vllm "$@" ;;
clear) set -- down "$@" ;;
help | -h | --help) usage && exit ;;
*) usage >&2 && exit 2 ;;
esac

root=$(dirname "$0")
make --silent --directory "$root" .venv/.runtime >&2
if [ -f .envrc ]; then
	# shellcheck source=/dev/null
	. ./.envrc
fi
exec "$root/.venv/bin/labctl" "$@"
