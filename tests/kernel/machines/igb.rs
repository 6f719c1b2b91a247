//! Four cores, and an igb. Its driver tells its interrupts, and has every setting that `xskit tune` changes.

use xskit::placement::{self, Work};
use xskit::testing::Link;

use super::is_machine;
use super::placement::{Nic, placement_tests};
use crate::rig::guest_namespace;
use crate::settings::deferral;
use crate::tune::{journal_of, kill_tune_at, refusal, shell, tune};

fn on_igb(test: impl FnOnce(&Nic)) {
    if !is_machine("igb") {
        return;
    }
    let namespace = guest_namespace("loop").unwrap();
    Link::existing(namespace.clone(), "other0").unwrap().set_up(true).unwrap();
    let link = Link::existing(namespace, "one0").unwrap();
    link.set_up(true).unwrap();
    shell(&link, "ethtool -X one0 default");
    let names =
        |_: &Link, queue| ["TxRx", "rx", "tx"].map(|kind| format!(" one0-{kind}-{queue}")).into();
    test(&Nic { link, names });
}

placement_tests!(on_igb);

/// Every setting, as ethtool and the kernel show it.
fn state(nic: &Nic) -> String {
    let shown = "ethtool -l one0; ethtool -g one0; ethtool -x one0; \
                 ethtool -n one0 rx-flow-hash udp4; ethtool -n one0 rx-flow-hash udp6";
    format!("{}{:?}{:?}", shell(&nic.link, shown), nic.affinities(), deferral(&nic.link))
}

/// Gives the state of a NIC that its administrator has set up badly.
fn mistune(nic: &Nic) -> String {
    nic.steer(&[3, 3, 1, 2, 0, 1]);
    shell(&nic.link, "ethtool -X one0 weight 1 0 0 0 0 3");
    state(nic)
}

#[test]
fn tune_changes_every_setting_and_undo_restores_each() {
    on_igb(|nic| {
        let before = mistune(nic);
        println!("{}", tune(&nic.link, ""));
        assert_eq!(state(nic), before);

        println!("{}", tune(&nic.link, "--apply"));
        let shown = |option| shell(&nic.link, &format!("ethtool {option}"));
        assert_eq!(nic.link.device().unwrap().rx_queues(), 2);
        assert_eq!(shown("-g one0").matches("\t1024\n").count(), 2);
        assert!(shown("-n one0 rx-flow-hash udp6").contains("L4 bytes 2 & 3"));
        let _inside = nic.link.namespace().enter().unwrap();
        let places = placement::of_device(&nic.link.device().unwrap(), Work::Receive).unwrap();
        assert_eq!([places[0].core, places[1].core], [Some(1), Some(3)]);
        assert_eq!(tune(&nic.link, ""), "# There is nothing to change.\n");

        tune(&nic.link, "--queues 8 --apply");
        nic.link.set_up(false).unwrap();
        assert!(refusal(&nic.link, "--undo").contains("switch it on"));
        nic.link.set_up(true).unwrap();
        println!("{}", tune(&nic.link, "--undo"));
        assert_eq!(state(nic), before);
        assert!(!journal_of(&nic.link).exists());
    });
}

#[test]
fn the_printed_commands_work() {
    on_igb(|nic| {
        mistune(nic);
        // Only the second run knows the new channels' interrupts.
        for _ in 0..2 {
            shell(&nic.link, &tune(&nic.link, ""));
        }
        assert_eq!(tune(&nic.link, ""), "# There is nothing to change.\n");
        let back = "ethtool -G one0 rx 256 tx 256; cd /sys/class/net/one0; \
                    for version in 4 6; do ethtool -N one0 rx-flow-hash udp$version sd; done; \
                    echo 0 > napi_defer_hard_irqs; echo 0 > gro_flush_timeout";
        shell(&nic.link, back);
    });
}

#[test]
fn an_interrupt_that_someone_has_moved_keeps_its_core_through_the_undos_reset() {
    on_igb(|nic| {
        nic.steer(&[3, 3, 3]);
        tune(&nic.link, "--apply");
        let irq = nic.interrupts(1)[0];
        shell(&nic.link, &format!("echo 1 > /proc/irq/{irq}/smp_affinity_list"));
        assert!(tune(&nic.link, "--undo").contains("# interrupt/rx/1 stays"));
        let read = |queue| format!("cat /proc/irq/{}/smp_affinity_list;", nic.interrupts(queue)[0]);
        assert_eq!(shell(&nic.link, &[0, 1, 2].map(read).concat()), "3\n1\n3\n");
    });
}

#[test]
fn an_undo_that_the_kernel_refuses_can_be_tried_again() {
    on_igb(|nic| {
        nic.steer(&[3, 3]);
        tune(&nic.link, "--queues 4 --apply");
        // The kernel removes no queue that a written table uses.
        shell(&nic.link, "ethtool -X one0 weight 1 0 0 1");
        assert!(refusal(&nic.link, "--undo").contains("1 of the"));
        let irq = nic.interrupts(1)[0];
        shell(
            &nic.link,
            &format!("ethtool -X one0 equal 2; echo 1 > /proc/irq/{irq}/smp_affinity_list"),
        );
        tune(&nic.link, "--undo");
        let read = |queue| format!("cat /proc/irq/{}/smp_affinity_list;", nic.interrupts(queue)[0]);
        assert_eq!(shell(&nic.link, &[0, 1].map(read).concat()), "3\n1\n");
        assert_eq!(nic.link.device().unwrap().rx_queues(), 2);
        assert!(!journal_of(&nic.link).exists());
    });
}

#[test]
fn undo_works_after_a_kill_amid_the_resets() {
    on_igb(|nic| {
        let before = mistune(nic);
        // Each round resets the NIC several times, so these are a sample of the steps.
        for stop in (3..).step_by(13) {
            let was_killed = kill_tune_at(&nic.link, "--apply", stop);
            kill_tune_at(&nic.link, "--undo", stop % 20 + 1);
            tune(&nic.link, "--undo");
            assert_eq!(state(nic), before, "it was killed at {stop}");
            if !was_killed {
                assert!(stop > 40, "it ended at {stop}");
                return;
            }
        }
    });
}
