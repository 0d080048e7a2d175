//! Finds an offset among the ends of a stack's runs: a static B+ tree whose nodes are compared in one go, with
//! vector instructions where the CPU has them.

/// The keys in a node. They fill two cache lines, which CPUs fetch as a pair.
const FAN: usize = 32;
const SECTOR_BITS: u32 = 9;
/// This value pads the last node of each level. It is greater than every key that is searched for.
const BEYOND: i32 = i32::MAX;

/// Keys in ascending order. Above the leaves, each key is the last key of a child.
#[derive(Clone, Copy)]
#[repr(C, align(128))]
struct Node([i32; FAN]);

/// An implementation of the search. Only [`Method::all`] creates one that needs special CPU instructions.
#[derive(Clone, Copy)]
pub struct Method {
    #[allow(dead_code, reason = "for the benchmark")]
    pub name: &'static str,
    search: unsafe fn(&Index, i32) -> usize,
}

impl Method {
    /// The methods that this CPU can run, with the fastest last.
    pub fn all() -> Vec<Self> {
        let mut all = vec![Self { name: "portable", search: portable }];
        #[cfg(target_arch = "x86_64")]
        if is_x86_feature_detected!("avx2") && is_x86_feature_detected!("popcnt") {
            all.push(Self { name: "AVX2", search: x86::avx2 });
            if is_x86_feature_detected!("avx512bw") {
                all.push(Self { name: "AVX-512", search: x86::avx512 });
            }
        }
        all
    }

    pub fn fastest() -> Self {
        Self::all().pop().expect("the portable one is always there")
    }
}

pub struct Index {
    root: Node,
    /// The levels below the root, from the top.
    levels: Vec<Box<[Node]>>,
    /// A key counts units of this many bits: sectors, unless the disk has more than 1 TiB.
    shift: u32,
    method: Method,
}

impl Index {
    /// `ends` are ascending multiples of a sector.
    pub fn new(ends: impl DoubleEndedIterator<Item = u64> + Clone, method: Method) -> Self {
        let last = ends.clone().next_back().unwrap_or(0);
        let fits = |shift: &u32| last.div_ceil(1 << shift) < BEYOND as u64;
        let shift = (SECTOR_BITS..u64::BITS).find(fits).expect("31 bits hold the top of any offset");
        let mut keys: Vec<i32> = ends.map(|end| end.div_ceil(1 << shift) as i32).chain([BEYOND]).collect();
        let node = |keys: &[i32]| Node(std::array::from_fn(|place| keys.get(place).copied().unwrap_or(BEYOND)));
        let mut levels = Vec::new();
        while keys.len() > FAN {
            let level: Box<[Node]> = keys.chunks(FAN).map(node).collect();
            keys = level.iter().map(|child| child.0[FAN - 1]).collect();
            levels.insert(0, level);
        }
        Self { root: node(&keys), levels, shift, method }
    }

    /// How many ends are at or before `offset`. Beyond 1 TiB it may leave out those in the offset's own unit.
    #[inline]
    #[allow(unsafe_code)]
    pub fn passed(&self, offset: u64) -> usize {
        let key = (offset >> self.shift).min(BEYOND as u64 - 1) as i32;
        // SAFETY: the functions only need their CPU instructions, which `Method::all` has detected.
        unsafe { (self.method.search)(self, key) }
    }

    /// `above` counts the keys of a node that are above the one that is looked for.
    #[inline(always)]
    fn descend(&self, above: impl Fn(&Node) -> usize) -> usize {
        // Nothing can overflow, and a check for it would be much of the work.
        let passed = |node: &Node| FAN.wrapping_sub(above(node));
        let step = |place: usize, level: &[Node]| place.wrapping_mul(FAN).wrapping_add(passed(&level[place]));
        self.levels.iter().fold(passed(&self.root), |place, level| step(place, level))
    }
}

fn portable(index: &Index, key: i32) -> usize {
    index.descend(|node| node.0.iter().fold(0_u32, |count, own| count.wrapping_add(u32::from(*own > key))) as usize)
}

#[cfg(target_arch = "x86_64")]
#[allow(unsafe_code)]
mod x86 {
    use std::arch::x86_64::*;

    use super::{Index, Node};

    #[target_feature(enable = "avx2,popcnt")]
    pub fn avx2(index: &Index, key: i32) -> usize {
        let key = _mm256_set1_epi32(key);
        index.descend(|node| {
            // SAFETY: the sizes are equal, and any bits are a vector.
            let [a, b, c, d] = unsafe { std::mem::transmute::<Node, [__m256i; 4]>(*node) };
            let pair = |low, high| _mm256_packs_epi32(_mm256_cmpgt_epi32(low, key), _mm256_cmpgt_epi32(high, key));
            // Packing reorders the comparison results, which does not change their count.
            _mm256_movemask_epi8(_mm256_packs_epi16(pair(a, b), pair(c, d))).count_ones() as usize
        })
    }

    #[target_feature(enable = "avx512bw,popcnt")]
    pub fn avx512(index: &Index, key: i32) -> usize {
        let key = _mm512_set1_epi32(key);
        index.descend(|node| {
            // SAFETY: the sizes are equal, and any bits are a vector.
            let halves = unsafe { std::mem::transmute::<Node, [__m512i; 2]>(*node) };
            let [low, high] = halves.map(|half| u32::from(_mm512_cmpgt_epi32_mask(half, key)));
            (high << 16 | low).count_ones() as usize
        })
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn every_method_agrees_with_a_binary_search() {
        use super::*;

        // Test around the sizes at which a level is added, with gaps that take the keys beyond 31 bits of sectors.
        for (count, gap) in
            [0, 1, 31, 32, 33, 1023, 1024, 1025, 40_000].into_iter().flat_map(|n| [(n, 1), (n, 1 << 33)])
        {
            let ends: Vec<u64> = (1..=count).map(|number| (number / 4 * gap + number) * 512).collect();
            let exact = |offset| ends.partition_point(|end| *end <= offset);
            for method in Method::all() {
                let index = Index::new(ends.iter().copied(), method);
                assert_eq!(index.shift == SECTOR_BITS, gap == 1 || count < 4);
                for offset in ends.iter().flat_map(|end| [end - 1, *end, end + 1]).chain([0, u64::MAX]) {
                    let expected = exact(offset >> index.shift << index.shift);
                    assert_eq!(index.passed(offset), expected, "{} at {offset} of {count}", method.name);
                }
            }
        }
    }
}
