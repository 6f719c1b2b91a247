//! A criterion that takes the fewest samples that it can.

use std::path::Path;
use std::time::Duration;

use criterion::Criterion;
use xskit::testing::bench::CoreTime;

pub fn quick_criterion(directory: &Path) -> Criterion<CoreTime> {
    let criterion = Criterion::default().with_measurement(CoreTime).output_directory(directory);
    let criterion = criterion.warm_up_time(Duration::from_nanos(1)).sample_size(10);
    criterion.measurement_time(Duration::from_nanos(1)).nresamples(1001)
}
