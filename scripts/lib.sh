# Shared by the scripts beside it.
# shellcheck shell=bash

cd "$(dirname "${BASH_SOURCE[0]}")/.." || exit 1

# The commit of the last release.
RELEASE=c320df7

# What building the crate needs.
# shellcheck disable=SC2034
BUILD_PACKAGES=(gcc make libc6-dev pkg-config libelf-dev zlib1g-dev)

# With the features `rebuild-bpf` and `vendored`.
# shellcheck disable=SC2034
FEATURE_PACKAGES=("${BUILD_PACKAGES[@]}" clang autoconf automake autopoint bison flex gawk)

# The tests download from an example with curl, ask the DNS example with dig and dnsperf, run the commands
# that errors advise, set up firewalls, share a chain with xdp-filter, and cross the NAT example.
GUEST_TOOLS=(bind9-dnsutils bpftool curl dash dnsperf ethtool iperf3 iproute2 iptables iputils-ping ipvsadm
    libcap2-bin nftables traceroute util-linux xdp-tools)

# They also compare filters with libpcap, compress captures, and ask for HTTP/3 with ngtcp2.
# shellcheck disable=SC2034
TEST_PACKAGES=("${BUILD_PACKAGES[@]}" "${GUEST_TOOLS[@]}" libpcap-dev netbase bzip2 lz4 xz-utils zstd
    ngtcp2-client)

# What building the benchmark's peers needs. xsk-rs builds a libxdp of its own.
# shellcheck disable=SC2034
PEER_PACKAGES=("${BUILD_PACKAGES[@]}" clang libbpf-dev libpcap-dev liburing-dev libxdp-dev llvm m4)

# What booting a guest needs.
# shellcheck disable=SC2034
GUEST_PACKAGES=(qemu-system-x86 busybox-static cpio xz-utils debian-archive-keyring)

# Every feature but those that choose how to build.
# shellcheck disable=SC2034
TEST_FEATURES=(--features 'cli,metrics-0_25,quinn-0_11,smoltcp-0_14,tracing')

# Cargo's options for the guests' programs: unoptimised, this package is too slow under emulation.
# shellcheck disable=SC2034
GUEST_PROFILE=(--config profile.dev.package.xskit.opt-level=1)

# The exit status of a check that could not be made, as in automake.
# shellcheck disable=SC2034
SKIPPED=77

die() {
    echo "$(basename "$0"): $*" >&2
    exit 1
}

as_root() {
    if [[ $EUID -eq 0 ]]; then
        "$@"
    elif command -v sudo > /dev/null; then
        sudo -- "$@"
    else
        die "this step needs root, and there is no sudo: $*"
    fi
}

# Installs those of the named Debian packages that are missing. Other systems get a list.
need_packages() {
    if ! command -v apt-get > /dev/null || ! command -v dpkg-query > /dev/null; then
        echo "This needs your system's equivalents of these Debian packages: $*" >&2
        return
    fi
    local package missing=()
    for package in "$@"; do
        dpkg-query -W -f '${Status}' "$package" 2> /dev/null | grep -q 'ok installed' ||
            missing+=("$package")
    done
    ((${#missing[@]})) || return 0
    echo "Installing with apt-get: ${missing[*]}" >&2
    as_root apt-get update -qq >&2
    as_root env DEBIAN_FRONTEND=noninteractive \
        apt-get install -y -qq --no-install-recommends "${missing[@]}" >&2
}

# unpack_release DIRECTORY [PATH...]: writes files of the last release there, by default all.
unpack_release() {
    git cat-file -e "$RELEASE^{commit}" || die "this clone lacks $RELEASE; try git fetch --unshallow"
    git archive "$RELEASE" "${@:2}" | tar -x -C "$1"
}

need_cargo() {
    command -v cargo > /dev/null || die "cargo is not on the PATH; install Rust with rustup"
}

# conda_rust VERSION NAME [PACKAGE...]: fetches a toolchain with more packages of its version, and
# prints the directory of its programs. It fails without micromamba.
conda_rust() {
    local version=$1 prefix
    prefix=$(realpath -m "target/toolchains/$2")
    shift 2
    set -- rust "rust-std-$(uname -m)-unknown-linux-gnu" "$@"
    if [[ ! -x $prefix/bin/rustc ]]; then
        command -v micromamba > /dev/null || return 1
        # The dependencies are a second C toolchain, and the system's will do.
        micromamba create --quiet --yes --prefix "$prefix" --override-channels --channel conda-forge \
            --no-deps "${@/%/=$version.0}" >&2 || return 1
    fi
    echo "$prefix/bin"
}

# Has cargo run what it builds through scripts/run-as-root, while it builds as the caller.
run_binaries_as_root() {
    local host
    host=$(rustc -vV | sed -n 's/^host: //p' | tr 'a-z-' 'A-Z_')
    export "CARGO_TARGET_${host}_RUNNER=./scripts/run-as-root"
}
