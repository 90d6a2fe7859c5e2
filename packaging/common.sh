# shellcheck shell=bash
# Shared by make-rpm and make-deb.
# shellcheck source=scripts/common.sh
. "$(dirname "${BASH_SOURCE[0]}")/../scripts/common.sh"
umask 022
export VERSION PACKAGE_RELEASE=${PACKAGE_RELEASE:-1}
VERSION=$(sed -n 's/^version = "\(.*\)"/\1/p' Cargo.toml)
DIST=$(realpath -m "${DIST:-dist}")
WORK=$(mktemp -d)
trap 'rm -rf "$WORK"' EXIT
mkdir -p "$DIST"
