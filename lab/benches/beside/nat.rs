//! The NAT example and the kernel's masquerading, each on one core.

use std::process::Command;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use xskit::testing::{Link, Namespace, NapiThreads, VethPair};
use xskit_lab::{become_client, cpu, median_by, napi, results, tool_path};

use crate::{Running, stream};

const WARM_UP: Duration = Duration::from_millis(200);
const TURN: Duration = Duration::from_millis(500);
const MASQUERADE: &str = "echo 1 > /proc/sys/net/ipv4/ip_forward
    nft 'table ip nat { chain out { type nat hook postrouting priority 100; oifname wan masquerade; }; }'";
/// The NAPI threads' share of the core: equal to a worker's, or what the workers leave.
const NICE_VALUES: [i32; 2] = [0, 19];

#[derive(Clone, Copy, PartialEq)]
enum Contestant {
    Kernel,
    Example,
}

#[derive(Clone, Copy)]
enum Load {
    /// UDP packets of this size, of a thousand flows.
    Flood(u32),
    Tcp,
}

fn shell(namespace: &Namespace, script: &str) -> Result<()> {
    let output = namespace.run(|| Command::new("sh").args(["-ec", script]).output())??;
    ensure!(output.status.success(), "{script}: {}", String::from_utf8_lossy(&output.stderr));
    Ok(())
}

/// A client, a NAT on `core`, and a server.
struct Network {
    /// The NAT's first, one for each link, and then the hosts'.
    napi: Vec<NapiThreads>,
    example: Option<Running>,
    lan: VethPair,
    wan: VethPair,
}

impl Network {
    fn new(contestant: Contestant, core: usize) -> Result<Self> {
        let nat = Namespace::new()?;
        let link = |name| VethPair::builder().near_end(&nat, name).ipv4(false);
        // As from a cable, packets come with their checksums.
        let lan = link("lan").unfinished_checksums(false).build()?;
        let wan = link("wan").unfinished_checksums(false).build()?;
        shell(&nat, "ip address add 10.0.0.1/16 dev lan; ip address add 192.0.2.1/24 dev wan")?;
        shell(&nat, "ip neighbour add 192.0.2.9 lladdr 02:00:00:00:00:09 dev wan")?;
        shell(
            lan.far().namespace(),
            "ip address add 10.0.0.2/16 dev far0; ip route add default via 10.0.0.1",
        )?;
        shell(wan.far().namespace(), "ip address add 192.0.2.2/24 dev far0")?;

        let mut example = None;
        if contestant == Contestant::Kernel {
            shell(&nat, MASQUERADE)?;
        } else {
            let mut command = Command::new("taskset");
            command.args(["-c", &core.to_string()]).arg(tool_path().with_file_name("examples/nat"));
            example = Some(nat.run(|| Running::start(command.args(["lan", "wan"])))??);
        }
        let napi = [&lan, &wan].map(|link| napi::receive_on(core, link.near(), link.far()));
        Ok(Self { napi: napi.into(), example, lan, wan })
    }

    fn cpu_seconds(&self) -> Result<f64> {
        let mut seconds =
            self.example.as_ref().map_or(0.0, |nat| cpu::child_seconds(nat.child.id()));
        for threads in &self.napi[..2] {
            seconds += threads.cpu_time()?.as_secs_f64();
        }
        Ok(seconds)
    }

    /// Packets for each second of the NAT's CPU time, and for each second. They are for a host that does not
    /// exist, so the server drops them as early as it can.
    fn flood(&self, size: u32) -> Result<[f64; 2]> {
        let client: &Link = self.lan.far();
        let mut command = Command::new(tool_path());
        command.args(
            format!(
                "txpush -i far0 --duration 10 --size {size} --dst-mac 02:00:00:00:00:01 \
                 --src 10.0.1.1-10.0.1.100:5000-5009 --dst 192.0.2.9"
            )
            .split(' '),
        );
        let _generator = client.namespace().run(|| Running::start(&mut command))??;
        let mut best = [0.0; 2];
        for nice in NICE_VALUES {
            napi::renice(&self.napi[0], nice);
            thread::sleep(WARM_UP);
            let packets_before = self.wan.far().received_packets()?;
            let cpu_before = self.cpu_seconds()?;
            let start = Instant::now();
            thread::sleep(TURN);
            let packets = (self.wan.far().received_packets()? - packets_before) as f64;
            let rates = [self.cpu_seconds()? - cpu_before, start.elapsed().as_secs_f64()]
                .map(|time| packets / time);
            if rates[1] > best[1] {
                best = rates;
            }
        }
        ensure!(best[1] > 0.0, "nothing came through");
        Ok(best)
    }

    /// Like `flood`, in kilobytes. The two hosts receive on the caller's core.
    fn tcp(&mut self) -> Result<[f64; 2]> {
        let own_core = cpu::allowed_cores()[0];
        for link in [&self.lan, &self.wan] {
            self.napi.push(napi::receive_on(own_core, link.far(), link.near()));
        }
        let cpu_before = self.cpu_seconds()?;
        let start = Instant::now();
        let server = ([192, 0, 2, 2], 0).into();
        let bytes =
            stream(self.lan.far().namespace(), self.wan.far().namespace(), server, 2 * TURN)?;
        let times = [self.cpu_seconds()? - cpu_before, start.elapsed().as_secs_f64()];
        Ok(times.map(|time| bytes as f64 / 1000.0 / time))
    }
}

pub fn run() -> Result<()> {
    let Some(core) = become_client("nat") else { return Ok(()) };
    let mut rows = Vec::new();
    for (load, name) in [
        (Load::Flood(64), "UDP of 64 bytes, Mpps"),
        (Load::Flood(1518), "UDP of 1518 bytes, Mpps"),
        (Load::Tcp, "one TCP stream, GB/s"),
    ] {
        let turn = |contestant| {
            let mut network = Network::new(contestant, core)?;
            match load {
                Load::Flood(size) => network.flood(size),
                Load::Tcp => network.tcp(),
            }
        };
        let mut rounds = Vec::new();
        for _ in 0..xskit_lab::rounds(7) {
            rounds.push([turn(Contestant::Kernel)?, turn(Contestant::Example)?]);
        }
        rows.push(format!(
            "{name} | {:.2} | {:.2} | {:.2} | {:.2}",
            median_by(&rounds, |[kernel, _]| kernel[0]) / 1e6,
            median_by(&rounds, |[_, example]| example[0]) / 1e6,
            median_by(&rounds, |[kernel, example]| example[0] / kernel[0]),
            median_by(&rounds, |[kernel, example]| example[1] / kernel[1]),
        ));
    }
    let heading = "Traffic | Masquerading, for a core | The example | Ratio | Ratio of the rates";
    let table = results::table(heading, &rows);
    println!("{table}");
    results::save("nat.md", &table);
    Ok(())
}
