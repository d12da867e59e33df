# Fetching programs from conda-forge and Debian into a directory of our own. Sourced by the scripts.

say() { echo "broker-kit: $*" >&2; }

fail() {
    say "$*"
    exit 1
}

conda_has() {
    command -v micromamba >/dev/null &&
        micromamba create --dry-run --yes --quiet --prefix "$(mktemp -u)" --override-channels -c conda-forge "$1" &>/dev/null
}

# conda_install SPEC PREFIX
conda_install() {
    say "installing $1 from conda-forge into $2"
    micromamba create --yes --quiet --prefix "$2" --override-channels -c conda-forge "$1"
}

# Runs apt-get or apt-cache on package lists of our own, which needs no root and leaves the system's alone.
apt_tool() {
    command -v apt-get >/dev/null || fail "found neither micromamba with conda-forge nor apt-get to install with"
    local lists=${XDG_CACHE_HOME:-$HOME/.cache}/broker-kit/apt-lists
    local options=(-qq -o "Dir::State::Lists=$lists" -o Dir::Cache::pkgcache= -o Dir::Cache::srcpkgcache=
        -o APT::Install-Recommends=false -o "APT::Sandbox::User=$(id -un)")
    mkdir -p "$lists/partial"
    if [[ -z $(find "$lists" -name updated -mmin -60) ]]; then
        apt-get "${options[@]}" update >&2
        touch "$lists/updated"
    fi
    "$1" "${options[@]}" "${@:2}"
}

# The upstream version of a package, as in 3.10.8.
debian_version() {
    apt_tool apt-cache show --no-all-versions "$1" | sed -nE 's/^Version: ([0-9]+:)?([0-9.]+).*/\2/p'
}

# A package and all that it needs.
debian_closure() { debian_missing -o Dir::State::status=/dev/null "$1"; }

# The part of that which this system lacks.
debian_missing() { apt_tool apt-get --simulate install "$@" | awk '$1 == "Inst" { print $2 }'; }

# debian_unpack ROOT PACKAGE...
debian_unpack() {
    local root=$1 package
    shift
    say "unpacking Debian's $1 into $root"
    mkdir -p "$root/debs"
    (cd "$root/debs" && apt_tool apt-get download "$@")
    for package in "$root"/debs/*.deb; do dpkg-deb --extract "$package" "$root"; done
    rm -r "$root/debs"
}

# debian_expose PREFIX PROGRAM...: makes programs under PREFIX/root callable as PREFIX/bin/NAME.
debian_expose() {
    local prefix=$1 program libraries
    shift
    libraries=$prefix/root/usr/lib/$(uname -m)-linux-gnu
    mkdir -p "$prefix/bin"
    for program; do
        printf '#!/bin/sh\nLD_LIBRARY_PATH=%q exec %q "$@"\n' "$libraries" "$program" >"$prefix/bin/${program##*/}"
        chmod +x "$prefix/bin/${program##*/}"
    done
}
