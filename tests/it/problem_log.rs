//! Which changes of the problems are announced.

use control::{Problem, Reason};
use edge_kube_proxy::status::problems::Problems;

#[test]
fn a_problem_is_announced_once_until_it_changes_or_returns() {
    let failure = |message: &str, attempts| {
        vec![Problem { attempts, ..Problem::new(Reason::SyncFailing, "rules", message.into()) }]
    };
    let no_node = || vec![Problem::new(Reason::NodeMissing, "Node", "no Node".into())];
    let mut problems = Problems::default();
    for current in [
        failure("line 27 failed", 1),
        failure("line 28 failed", 2),
        failure("lock held", 3),
        Vec::new(),
        failure("lock held", 1),
        no_node(),
        no_node(),
    ] {
        problems.update(current);
    }
    let announced: Vec<_> = problems.unposted.iter().map(|(_, message)| message.as_str()).collect();
    assert_eq!(announced, ["line 27 failed", "lock held", "lock held", "no Node"]);
    assert_eq!(Vec::from_iter(problems.messages()), [(Reason::NodeMissing, "no Node")]);
}
