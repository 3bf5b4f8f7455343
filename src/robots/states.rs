//! The state of each origin's file in memory, within a limit on bytes.

use super::RobotsCopy;
use super::key::CopyKey;
use crate::rules::robots::state::RobotsState;
use crate::support::lru::LruCache;

/// The memory that an entry takes apart from its copy: its key, its state and the map's own records.
const ENTRY_OVERHEAD: usize = 1024;

pub type States = LruCache<CopyKey, RobotsState<RobotsCopy>>;

/// A copy grows as its rules are compiled for more names. That counts from its next use.
pub fn limited_to(max_bytes: usize) -> States {
    States::weighted(max_bytes, |state| {
        let size = state.copy().map_or(0, |copy| copy.memory_size());
        // The allocator rounds each block up to a size class, by an eighth on average.
        ENTRY_OVERHEAD + size + size / 8
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::robots::copy::tests::copy_of;
    use crate::robots::kind::FileKind;
    use crate::rules::robots::RobotsResponse;
    use crate::rules::target::Target;
    use crate::support::time::Moment;

    const MIB: usize = 1024 * 1024;

    fn key(index: usize) -> CopyKey {
        let url = Target::parse(&format!("https://{index}.shop.test/"));
        CopyKey {
            file: FileKind::RobotsTxt,
            origin: url.unwrap().origin,
            address: None,
            login: None,
        }
    }

    /// Inserts a copy of `file` for each of `count` origins, with its rules parsed for one name.
    fn fill(states: &States, count: usize, file: &str) {
        for index in 0..count {
            let mut state = RobotsState::default();
            state
                .confirm(Moment::EPOCH, copy_of(file))
                .unwrap()
                .rules("Bot");
            states.insert(key(index), state);
        }
    }

    /// A file of 110 KB, whose rules for `agent` take three times as much.
    fn wildcard_rules(agent: &str) -> String {
        let lines: Vec<_> = (0..10_000).map(|index| format!("Allow:*{index}")).collect();
        format!("User-agent: {agent}\n{}", lines.join("\n"))
    }

    #[test]
    fn compiled_rules_count_towards_the_limit() {
        let states = limited_to(MIB);
        fill(&states, 5, &wildcard_rules("*"));
        let kept: Vec<_> = (0..5)
            .filter(|index| states.get(&key(*index)).is_some())
            .collect();
        assert_eq!(kept, [3, 4]);
    }

    #[test]
    fn so_do_rules_that_are_compiled_later() {
        let states = limited_to(MIB);
        fill(&states, 5, &wildcard_rules("OtherBot"));
        assert_eq!(states.keys().len(), 5);
        for index in 0..5 {
            if let Some(state) = states.get(&key(index)) {
                state.copy().unwrap().rules("OtherBot");
                states.get(&key(index));
            }
        }
        assert!(states.keys().len() < 5);
    }

    #[tokio::test]
    async fn each_state_weighs_1_kib_and_reservations_count_on_top() {
        let location = "a".repeat(64 << 10);
        let file = copy_of(&format!(
            r#"[{{"location":"/{location}","tdm-reservation":1}}]"#
        ));
        // Its location counts five times, so it weighs a little over 360 KiB.
        let copy = RobotsCopy::parse(FileKind::TdmRep, None, RobotsResponse::clone(&file)).await;
        let mut large = RobotsState::default();
        large.confirm(Moment::EPOCH, copy.unwrap());
        for (state, offered, kept) in [(RobotsState::default(), 1025, 1024), (large, 5, 2)] {
            let states = limited_to(MIB);
            (0..offered).for_each(|index| states.insert(key(index), state.clone()));
            assert_eq!(states.keys().len(), kept);
        }
    }

    #[test]
    fn a_small_file_counts_for_little() {
        let states = limited_to(MIB);
        fill(
            &states,
            400,
            "User-agent: *\nDisallow: /cart\nDisallow: /*?sort=",
        );
        assert_eq!(states.keys().len(), 400);
    }
}
