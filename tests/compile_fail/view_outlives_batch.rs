fn first_byte(batch: xskit::Batch) -> u8 {
    let packet = batch.get(0).unwrap();
    drop(batch);
    packet[0]
}

fn main() {}
