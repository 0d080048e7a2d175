/// `count` fresh seeds, or only `AENV_SEED` if it is set. The last one that a failed test printed replays it.
pub fn seeds(count: u64) -> impl Iterator<Item = u64> {
    let (first, count) = match std::env::var("AENV_SEED") {
        Ok(seed) => (seed.parse().expect("AENV_SEED is a number"), 1),
        Err(_) => (u64::from(rand::random::<u32>()), count),
    };
    (first..first + count).inspect(|seed| println!("AENV_SEED={seed}"))
}
