fn receive(rx: std::sync::Arc<xskit::RxQueue>, mut one: xskit::Batch, mut other: xskit::Batch) {
    let shared = rx.clone();
    std::thread::spawn(move || shared.recv(&mut one));
    rx.recv(&mut other).unwrap();
}

fn main() {}
