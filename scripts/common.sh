# shellcheck shell=bash
# Shared by the scripts beside it. They all run in the repository's root.
set -euo pipefail
cd "$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")/.."
export SLURM_VLLM_CACHE=${SLURM_VLLM_CACHE:-/var/tmp/slurm-vllm}
CACHE=$SLURM_VLLM_CACHE
export PATH=$PATH:/usr/sbin:/sbin:${CARGO_HOME:-$HOME/.cargo}/bin

say() { echo "${0##*/}: $*" >&2; }

die() {
  say "$*"
  exit 1
}

# Keeps the environment, for its proxies, certificates and SLURM_VLLM_* settings.
as_root() {
  if [ "$EUID" = 0 ]; then
    "$@"
  elif command -v sudo >/dev/null; then
    sudo --preserve-env --set-home "$@"
  else
    die "this needs root, and sudo is not installed; run it as root"
  fi
}

# Root runs programs from the cache, and the sandbox's users read it.
prepare_cache() {
  case $CACHE in
    /tmp/* | /run/* | [!/]*) die "SLURM_VLLM_CACHE must be an absolute path outside /tmp and /run" ;;
  esac
  [ -e "$CACHE" ] || as_root install -d -m 755 "$CACHE"
  local owner
  owner=$(stat -c %u "$CACHE")
  [[ $owner == 0 || $owner == "${SUDO_UID:-$EUID}" ]] ||
    die "$CACHE belongs to another user; remove it or set SLURM_VLLM_CACHE"
}
