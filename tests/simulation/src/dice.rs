//! Where every choice comes from: a seed, or a fuzzer's input.

pub struct Dice {
    /// Used up from the back, before the generator takes over.
    script: Vec<u8>,
    state: u64,
}

impl Dice {
    pub fn seeded(seed: u64) -> Self {
        Self { script: Vec::new(), state: seed }
    }

    pub fn scripted(script: &[u8]) -> Self {
        Self { script: script.iter().rev().copied().collect(), state: 0 }
    }

    pub fn byte(&mut self) -> u8 {
        self.script.pop().unwrap_or_else(|| {
            // A linear congruential generator, whose top bits are good enough here.
            self.state = (self.state.wrapping_mul(0x5851_F42D_4C95_7F2D)).wrapping_add(0x9E37_79B9);
            (self.state >> 56) as u8
        })
    }

    /// A number under `bound`, from as few bytes as it takes.
    pub fn below(&mut self, bound: usize) -> usize {
        let (mut number, mut range) = (0, 1);
        while range < bound {
            (number, range) = (number << 8 | usize::from(self.byte()), range << 8);
        }
        number % bound
    }

    pub fn one_in(&mut self, odds: usize) -> bool {
        self.below(odds) == odds - 1
    }

    pub fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())]
    }

    /// One of `len` places, if there is any.
    pub fn index(&mut self, len: usize) -> Option<usize> {
        (len > 0).then(|| self.below(len))
    }

    /// All of `len` half of the time, and otherwise at least one.
    pub fn part_of(&mut self, len: usize) -> usize {
        if len > 0 && self.one_in(2) { 1 + self.below(len) } else { len }
    }
}
