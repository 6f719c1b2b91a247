//! Four cores, and a virtio-net with four queues. Its driver tells no interrupts, so their names must.

use xskit::testing::Link;

use super::is_machine;
use super::placement::{Nic, placement_tests};
use crate::rig::guest_namespace;
use crate::tune::{shell, tune};

fn on_virtio(test: impl FnOnce(&Nic)) {
    if !is_machine("cores") {
        return;
    }
    let link = Link::existing(guest_namespace("tap").unwrap(), "tap0").unwrap();
    link.set_up(true).unwrap();
    let names = |link: &Link, queue| {
        let device = shell(link, "basename $(readlink /sys/class/net/tap0/device)");
        ["input", "output"]
            .map(|direction| format!(" {}-{direction}.{queue}", device.trim()))
            .into()
    };
    test(&Nic { link, names });
}

placement_tests!(on_virtio);

#[test]
fn tune_gives_each_node_a_queue_and_undo_restores_the_interrupts() {
    on_virtio(|nic| {
        nic.steer(&[3, 3, 1, 2]);
        let before = nic.affinities();
        tune(&nic.link, "--apply");
        assert_eq!(nic.affinities(), ["0", "0", "2", "2"]);
        tune(&nic.link, "--undo");
        assert_eq!(nic.affinities(), before);
    });
}
