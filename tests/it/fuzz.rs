//! A short, seeded run of the fuzz targets, so that they stay alive between real runs.

#[path = "../fuzz/targets.rs"]
mod targets;

use lab::random::Random;

#[test]
fn no_mutation_of_good_input_panics() {
    let splices: [&[u8]; 10] = [
        b"null",
        b"\"",
        b"\\",
        b"[",
        b"{}",
        b"-1",
        b"99999999999999999999",
        b"\n",
        b"\xc3\xa9",
        b"\xff",
    ];
    for (seed, (_, sample, target)) in targets::ALL.into_iter().enumerate() {
        let mut random = Random::new(seed as u64);
        for _ in 0..300 {
            let mut input = sample.to_vec();
            for _ in 0..=random.below(3) {
                let from = random.below(input.len() + 1);
                let to = input.len().min(from + random.pick(&[0, 1, 4, 40, 4000]));
                input.splice(from..to, random.pick(&splices).iter().copied());
            }
            target(&input);
        }
    }
}
