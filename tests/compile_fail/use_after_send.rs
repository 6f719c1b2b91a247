fn view(tx: &mut xskit::TxQueue, batch: &mut xskit::Batch) {
    let mut packet = batch.get_mut(0).unwrap();
    tx.send(batch).unwrap();
    packet[0] = 1;
}

fn frame(batch: &mut xskit::Batch, mut frame: xskit::Frame) {
    batch.push_frame(frame).unwrap();
    frame[0] = 1;
}

fn main() {}
