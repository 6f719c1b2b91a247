//! Live sets, with copies that stand in for the kernel's tries.

use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv4Addr};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

use super::live::MOST_LEFTOVERS;
use super::*;
use crate::error::{Error, ErrorKind};
use crate::lock::Lock;

#[derive(Default)]
struct FakeTrie {
    entries: Lock<BTreeSet<SetMember>>,
    refuses: AtomicBool,
    waits: AtomicUsize,
}

impl FakeTrie {
    fn following(set: &AddressSet) -> Arc<Self> {
        let trie = Arc::new(Self::default());
        set.lookup_set().copy_to(&(Arc::clone(&trie) as _)).unwrap();
        trie
    }

    fn check(&self) -> Result<()> {
        if self.refuses.load(Relaxed) {
            return Err(Error::invalid("change a trie", "it refuses", "do without"));
        }
        Ok(())
    }

    fn has(&self, entry: impl Into<Prefix>) -> bool {
        self.entries.lock().contains(&SetMember::of_prefix(entry.into()))
    }

    fn covers(&self, address: Ipv4Addr) -> bool {
        let wanted = SetMember::of_prefix(address.into());
        self.entries.lock().iter().any(|&entry| wanted.lies_within(entry))
    }
}

impl SetCopy for FakeTrie {
    fn add(&self, member: SetMember) -> Result<()> {
        self.check()?;
        self.entries.lock().insert(member);
        Ok(())
    }

    fn remove(&self, member: SetMember) -> Result<()> {
        self.check()?;
        self.entries.lock().remove(&member);
        Ok(())
    }

    fn wait_for_lookups(&self) -> Result<()> {
        self.waits.fetch_add(1, Relaxed);
        self.check()
    }
}

fn prefix(text: &str) -> Prefix {
    text.parse().unwrap()
}

#[test]
fn every_copy_agrees_with_a_plain_list_even_if_some_refuse_changes() {
    let mut random = fastrand::Rng::with_seed(1);
    let set = AddressSet::new();
    let mut listed = BTreeSet::new();
    let mut tries = [(); 3].map(|()| FakeTrie::following(&set));
    for _ in 0..5000 {
        let entry = Prefix::new(Ipv4Addr::from(random.u32(..32)).into(), random.u8(27..=32));
        let entry = entry.unwrap();
        let odd_one = random.usize(..tries.len());
        if random.u8(..50) == 0 {
            tries[odd_one] = FakeTrie::following(&set);
        }
        tries[odd_one].refuses.store(random.u8(..5) == 0, Relaxed);
        if random.u8(..5) == 0 {
            if let Ok(is_new) = set.insert(entry) {
                assert_eq!(is_new, listed.insert(entry));
            }
        } else if let Ok(was_there) = set.remove(entry) {
            assert_eq!(was_there, listed.remove(&entry));
        }
        tries[odd_one].refuses.store(false, Relaxed);

        assert_eq!(set.to_vec(), Vec::from_iter(listed.iter().copied()));
        for address in (0..32).map(Ipv4Addr::from) {
            let has_address =
                |entry: &Prefix| Prefix::new(address.into(), entry.bits()).unwrap() == *entry;
            let expected = listed.iter().any(has_address);
            assert_eq!(set.contains(address), expected);
            assert!(tries.iter().all(|trie| trie.covers(address) == expected));
        }
    }
    set.clear().unwrap();
    assert!(set.is_empty() && tries.iter().all(|trie| trie.entries.lock().is_empty()));
}

#[test]
fn a_covered_entry_leaves_a_trie_only_after_the_lookups_that_may_need_it() {
    let set = AddressSet::new();
    let trie = FakeTrie::following(&set);
    let hosts = Vec::from_iter((0..=MOST_LEFTOVERS as u32).map(Ipv4Addr::from));
    set.insert_all(hosts.iter().copied()).unwrap();
    set.insert(prefix("0.0.0.0/8")).unwrap();
    for &host in &hosts[1..] {
        assert!(set.remove(host).unwrap() && trie.has(host));
    }
    assert_eq!(trie.waits.load(Relaxed), 0);
    set.remove(hosts[0]).unwrap();
    assert_eq!((trie.waits.load(Relaxed), trie.entries.lock().len()), (1, 2));

    // A network that has just come may be what a lookup has missed.
    set.insert(prefix("0.0.0.0/24")).unwrap();
    set.remove(prefix("0.0.0.0/8")).unwrap();
    assert!(trie.has(hosts[0]));
    let held = set.lookup_set().stop_copying_to(&(Arc::clone(&trie) as _));
    assert_eq!(BTreeSet::from_iter(held), *trie.entries.lock());
    set.clear().unwrap();
    assert_eq!(trie.entries.lock().len(), 2);
}

#[test]
fn a_mapped_address_is_its_ipv4_address() {
    let set = AddressSet::new();
    set.insert_all(["::ffff:192.0.2.1", "::ffff:10.0.0.0/104", "::/0"].map(prefix)).unwrap();
    assert_eq!(set.to_vec(), ["10.0.0.0/8", "192.0.2.1", "::/0"].map(prefix));
    let contains = |text: &str| set.contains(text.parse::<IpAddr>().unwrap());
    assert!(contains("::ffff:10.1.2.3") && contains("192.0.2.1") && contains("::1"));
    assert!(!contains("::ffff:192.0.2.2") && !contains("192.0.2.2"));
    assert!(set.remove(prefix("::ffff:192.0.2.1")).unwrap());
}

#[test]
#[cfg_attr(miri, ignore = "it would take hours")]
fn a_full_set_refuses_only_what_is_new() {
    let set = AddressSet::new();
    set.insert_all((0..AddressSet::LIMIT as u32).map(Ipv4Addr::from)).unwrap();
    let error = set.insert(Ipv4Addr::BROADCAST).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::ResourceLimit);
    assert!(!set.insert(Ipv4Addr::UNSPECIFIED).unwrap());
    set.remove(Ipv4Addr::UNSPECIFIED).unwrap();
    assert!(set.insert(Ipv4Addr::BROADCAST).unwrap());
}
