//! BPF programs and IPVS, which act on a socket's datagrams with no rule of a firewall.

#![expect(unsafe_code, reason = "libbpf-rs loads no program from bare instructions")]

use std::fs::{self, File};
use std::net::UdpSocket as KernelSocket;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::path::Path;
use std::{env, ptr};

use libbpf_rs::libbpf_sys as bpf;
use xskit::net::BlockingUdpSocket;

use super::{
    arrives, assert_fast, await_fast, await_obstacle, bind, configure, obstacle, with_programs,
};
use crate::net::builder_of;
use crate::rig::{PORT, in_own_process, skip, try_script};

/// Attaches a program that only returns `verdict`, until its link is closed. `None` if the kernel has no
/// such hook.
fn attach(program_type: u32, attach_type: u32, target: i32, verdict: i32) -> Option<OwnedFd> {
    let instruction =
        |code: u32, imm| bpf::bpf_insn { code: code as u8, imm, ..Default::default() };
    let code = [
        instruction(bpf::BPF_ALU64 | bpf::BPF_MOV, verdict),
        instruction(bpf::BPF_JMP | bpf::BPF_EXIT, 0),
    ];
    // SAFETY: zeros make valid options.
    let mut options: bpf::bpf_prog_load_opts = unsafe { std::mem::zeroed() };
    options.sz = size_of_val(&options) as _;
    options.expected_attach_type = attach_type;
    // SAFETY: the pointers are good for the calls, and each descriptor is new, so nothing else owns it.
    unsafe {
        let program = bpf::bpf_prog_load(
            program_type,
            ptr::null(),
            c"GPL".as_ptr(),
            code.as_ptr(),
            2,
            &raw mut options,
        );
        assert!(program >= 0, "{program}");
        let program = OwnedFd::from_raw_fd(program);
        let link = bpf::bpf_link_create(program.as_raw_fd(), target, attach_type, ptr::null());
        if link >= 0 { Some(OwnedFd::from_raw_fd(link)) } else { None }
    }
}

#[test]
fn a_tcx_program_and_one_that_chooses_the_socket_are_obeyed() {
    with_programs(&[], |rig| {
        const TCX_NEXT: i32 = -1;
        let socket = bind(rig);
        let namespace = File::open("/proc/thread-self/ns/net").unwrap();
        let link =
            attach(bpf::BPF_PROG_TYPE_SK_LOOKUP, bpf::BPF_SK_LOOKUP, namespace.as_raw_fd(), 0);
        await_obstacle(&socket, "an `sk_lookup` program");
        assert!(!arrives(rig, &socket, &rig.client()));
        drop(link);
        await_fast(rig, &socket);

        let index = rig.near.device().unwrap().index().cast_signed();
        let Some(link) = attach(bpf::BPF_PROG_TYPE_SCHED_CLS, bpf::BPF_TCX_EGRESS, index, TCX_NEXT)
        else {
            return skip("tcx needs Linux 6.6");
        };
        await_obstacle(&socket, "a tcx program on near0 may act on outgoing datagrams");
        drop(link);
        await_fast(rig, &socket);
    });
}

#[test]
fn the_programs_of_a_sockets_cgroup_are_obeyed() {
    if env::var_os("XSKIT_MACHINE").is_none() {
        return skip("cgroups belong to the whole machine; scripts/test-kernels runs it");
    }
    in_own_process(|| {
        with_programs(&[], |rig| {
            let root = Path::new("/sys/fs/cgroup");
            configure(rig, "mountpoint -q /sys/fs/cgroup || mount -t cgroup2 none /sys/fs/cgroup");
            fs::create_dir_all(root.join("slice/service")).unwrap();
            let join = |cgroup| fs::write(root.join(cgroup).join("cgroup.procs"), "0").unwrap();
            let slice = File::open(root.join("slice")).unwrap();
            let deny = |attach_type| {
                attach(bpf::BPF_PROG_TYPE_CGROUP_SKB, attach_type, slice.as_raw_fd(), 0)
            };
            // The far end's sockets must not be in the slice.
            let client = crate::rig::kernel_socket(&rig.far, (rig.far.ipv4(), 0).into());
            client.connect((rig.near.ipv4(), PORT)).unwrap();
            join("slice/service");
            let socket = bind(rig);
            join("");
            assert_fast(rig, &socket);

            let link = deny(bpf::BPF_CGROUP_INET_INGRESS);
            await_obstacle(&socket, "a BPF program of the cgroup /sys/fs/cgroup/slice/service");
            assert!(!arrives(rig, &socket, &client));
            drop(link);
            await_fast(rig, &socket);
            drop(socket);

            // As with socket activation, the socket is made in another cgroup than that of the server.
            let _link = deny(bpf::BPF_CGROUP_INET_EGRESS);
            join("slice/service");
            let passed = KernelSocket::bind(("0.0.0.0", PORT)).unwrap();
            join("");
            let socket: BlockingUdpSocket = builder_of(rig).adopt(passed).unwrap();
            assert!(socket.send_to(b"x", client.local_addr().unwrap()).is_err());
            assert!(obstacle(&socket).unwrap().contains("slice/service may act on outgoing"));
        });
    });
}

#[test]
fn a_virtual_service_of_ipvs_gets_its_datagrams() {
    with_programs(&["ipvsadm"], |rig| {
        if try_script(rig.near.namespace(), "test -e /proc/thread-self/net/ip_vs").is_err() {
            return skip("it needs IPVS; scripts/test-kernels runs it");
        }
        configure(rig, "ipvsadm -A -t 198.18.0.1:7777 -s rr; ipvsadm -A -u 198.18.0.1:53 -s rr");
        let socket = bind(rig);
        assert_fast(rig, &socket);
        configure(rig, "ipvsadm -A -u 198.18.0.1:7777 -s rr");
        await_obstacle(&socket, "the IPVS service on 198.18.0.1, port 7777,");
        assert!(!arrives(rig, &socket, &rig.client()));
        configure(rig, "ipvsadm -C; ipvsadm -A -u [2001:2::1]:53 -s rr");
        await_fast(rig, &socket);
        configure(rig, "ipvsadm -a -u [2001:2::1]:53 -r [2001:2::1]:7777 -m");
        await_obstacle(&socket, "the IPVS real server on 2001:2::1, port 7777,");
    });
}
