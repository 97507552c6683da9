use std::net::SocketAddr;

use model::HealthCheck;

use super::{settings, step};
use crate::ports::Ports;
use crate::role::{OtherProxy, Role};
use crate::{Action, HostAction, Listening};

const CHECK: u16 = 31_000;
const STANDBY: Role = Role::Standby(OtherProxy::Process(7));

/// A time, our role, the ports that others hold, the ports that we must then hold, and how many
/// problems there must be.
type Row<'a> = (f64, Role, &'a [u16], &'a [u16], usize);

#[track_caller]
fn play(rows: &[Row]) {
    let (mut ports, settings, mut held) = (Ports::default(), settings(), Vec::new());
    let address = ([0, 0, 0, 0], CHECK).into();
    ports.want_checks(vec![HealthCheck { service: "a/b".into(), address, local_endpoints: 1 }]);
    for &(now, role, taken, wanted, problem_count) in rows {
        let step = &mut step(now);
        ports.advance(role, &settings, step);
        if let Some(Action::Host(HostAction::Listen(asked))) = step.actions.pop() {
            let is_free = |address: &SocketAddr| !taken.contains(&address.port());
            let all = asked
                .health
                .into_iter()
                .chain(asked.metrics)
                .chain(asked.checks.iter().map(|it| it.address));
            let (opened, failed): (Vec<_>, Vec<_>) = all.partition(is_free);
            held = opened.iter().map(SocketAddr::port).collect();
            let in_use =
                |address| (address, std::io::Error::from(std::io::ErrorKind::AddrInUse).into());
            let vacant = asked.watched.into_iter().filter(is_free).collect();
            ports.listening(
                Listening { failed: failed.into_iter().map(in_use).collect(), vacant },
                &settings,
                step,
            );
        }
        assert_eq!((&held[..], ports.problems.len()), (wanted, problem_count), "at {now}");
    }
}

#[test]
fn each_role_has_its_ports() {
    play(&[
        (0.0, Role::Starting, &[], &[], 0),
        (1.0, Role::Active, &[10256], &[10249, CHECK], 1),
        (2.0, Role::Active, &[], &[10256, 10249, CHECK], 0),
        (3.0, Role::Checking, &[], &[10256, CHECK], 0),
        (4.0, STANDBY, &[10249], &[CHECK], 0),
        (5.0, Role::Standby(OtherProxy::Twin), &[], &[], 0),
    ]);
}

#[test]
fn on_standby_a_health_check_port_is_taken_once_it_has_been_vacant_for_two_seconds() {
    play(&[
        (0.0, STANDBY, &[], &[], 0),
        (1.0, STANDBY, &[CHECK], &[], 0),
        (2.0, STANDBY, &[], &[], 0),
        (3.0, STANDBY, &[], &[], 0),
        (4.0, STANDBY, &[], &[CHECK], 0),
    ]);
}

#[test]
fn on_standby_the_metrics_port_is_taken_once_kube_proxy_has_passed_it_up() {
    let answers = Role::Standby(OtherProxy::Port(([127, 0, 0, 1], 10256).into()));
    play(&[
        (0.0, answers, &[CHECK], &[], 0),
        (6.0, answers, &[CHECK], &[], 0),
        (7.0, answers, &[CHECK], &[10249], 0),
        (8.0, answers, &[CHECK], &[10249], 0),
    ]);
    play(&[
        (0.0, STANDBY, &[CHECK], &[], 0),
        (89.0, STANDBY, &[CHECK], &[], 0),
        (90.0, STANDBY, &[CHECK], &[10249], 0),
    ]);
}
