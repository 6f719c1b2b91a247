# Downloading and unpacking Debian's kernels. Nothing is installed.
# shellcheck shell=bash

CACHE=$(realpath -m "${XSKIT_GUEST_CACHE:-target/guests}")
# Debian's name for what the guests run.
ARCH=amd64
KEYRING=/usr/share/keyrings/debian-archive-keyring.gpg

# The mirror for a suite: the machine's own, unless the environment names one.
mirror() {
    local label=Debian variable=XSKIT_DEBIAN_MIRROR
    [[ $1 != *-security ]] || label=Debian-Security variable=XSKIT_DEBIAN_SECURITY_MIRROR
    local found=${!variable:-}
    # shellcheck disable=SC2016
    [[ -n $found ]] || found=$(apt-get indextargets --format '$(REPO_URI)' "Label: $label" | sed -n 1p)
    [[ -n $found ]] || die "this machine has no $label mirror; set $variable to one"
    echo "$found"
}

# Runs an apt command on one suite, with lists of its own.
apt_in() {
    local suite=$1 command=$2
    shift 2
    local dir=$CACHE/apt/$suite-$ARCH
    local options=(
        -o "Dir::Etc::SourceList=$dir/sources.list" -o Dir::Etc::SourceParts=/nonexistent
        -o "Dir::State::Lists=$dir/lists" -o Dir::State::Status=/dev/null -o "Dir::Cache=$dir"
        -o "APT::Architecture=$ARCH" -o "APT::Architectures=$ARCH" -o Acquire::Languages=none
        -o "APT::Sandbox::User=$(id -un)" -o Acquire::Retries=3
    )
    # Backports roll, so an older list names files that are gone.
    if [[ -z $(find "$dir/updated" -mmin -60 2> /dev/null) ]]; then
        mkdir -p "$dir/lists/partial"
        local uri
        uri=$(mirror "$suite")
        echo "deb [signed-by=$KEYRING] $uri $suite main" > "$dir/sources.list"
        apt-get "${options[@]}" -qq --error-on=any update >&2
        touch "$dir/updated"
    fi
    "$command" "${options[@]}" "$@"
}

# Prints the package of `suite` with the highest version among those whose names match.
newest_package() {
    local suite=$1 pattern=$2 name
    name=$(apt_in "$suite" apt-cache pkgnames linux- | grep -E "$pattern" | sort -V | tail -n 1) ||
        die "$suite has no package that matches $pattern"
    echo "$name"
}

unpack() {
    local suite=$1 into=$2 package
    shift 2
    mkdir -p "$into"
    (cd "$into" && apt_in "$suite" apt-get -qq download "$@" >&2)
    for package in "$into"/*.deb; do
        dpkg -x "$package" "$into"
    done
}

# Leaves a kernel and its few needed modules in $CACHE/NAME. Delete that to fetch a newer one.
fetch_kernel() {
    local name=$1 suite=$2 pattern=$3
    local dir=$CACHE/$name image module
    [[ -f $dir/wanted && $(< "$dir/wanted") == "${MODULES[*]}" ]] && return
    image=$(newest_package "$suite" "$pattern")
    echo "Fetching $image" >&2
    rm -rf "$dir"
    if [[ $image == linux-binary-* ]]; then
        unpack "$suite" "$dir/unpacked" "$image" "${image/binary/modules}"
    else
        unpack "$suite" "$dir/unpacked" "$image"
    fi
    mkdir "$dir/modules"
    for module in "${MODULES[@]}"; do
        find "$dir/unpacked" -name "$module.ko*" -exec cp {} "$dir/modules" \;
    done
    find "$dir/modules" -name '*.xz' -exec xz -d {} +
    image=$(find "$dir/unpacked" -type f -name 'vmlinuz*' | sed -n 1p)
    mv "$image" "$dir/vmlinuz"
    rm -rf "$dir/unpacked"
    echo "${MODULES[*]}" > "$dir/wanted"
}

# recent_qemu PROGRAM PACKAGE: prints the path of QEMU 8 or later, which has the igb model.
recent_qemu() {
    if "$1" -device help | grep '"igb"' > /dev/null; then
        echo "$1"
        return
    fi
    local program=$CACHE/qemu/usr/bin/$1
    [[ -x $program ]] || ARCH=amd64 unpack bookworm-backports "$CACHE/qemu" "$2" qemu-system-common
    echo "$program"
}
