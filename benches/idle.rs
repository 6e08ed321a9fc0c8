//! The agent's memory with 5,000 and 50,000 idle connections. `make bench-idle` runs it.

use std::{
    env,
    io::{Read, Write},
    net::{TcpListener, TcpStream},
    process::{Command, ExitCode},
    time::Duration,
};

use rhumb_sandbox::{Agent, Cluster, KubeProxy, Result, Service, raise_descriptor_limit, seal};

/// Each pod has ports for about 28,000 connections, and finds them slowly past half of that.
const PER_POD: usize = 10_000;
/// How much more a connection may cost among many than among a tenth as many.
const MAX_RATIO: f64 = 1.25;
/// Long enough for keepalive to give up on a connection whose probes are all lost.
const IDLE: Duration = Duration::from_secs(180);
const CLUSTER_IP: [u8; 4] = [10, 0, 2, 2];
const PORT: u16 = 7000;

const REQUEST: &[u8] = b"GET / HTTP/1.1\r\nHost: app\r\n\r\n";
const REPLY: &[u8] = b"HTTP/1.1 204 No Content\r\n\r\n";

fn main() -> ExitCode {
    run()
        .inspect_err(|error| eprintln!("error: {error}"))
        .map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}

fn run() -> Result<()> {
    let count = env::args().skip(1).find(|word| word != "--bench").unwrap_or("50000".into());
    let count = (count.parse().ok().filter(|count| (1000..=1_000_000).contains(count)))
        .ok_or(format!("{count:?} is not a number of connections from 1000 to 1000000"))?;
    // The agent has two sockets for each connection, and keeps some room for other pods.
    raise_descriptor_limit(count as u64 * 5 / 2 + 2500)?;
    seal()?;
    println!("| | Connections | Agent's descriptors | Resident, MiB | Bytes for each |");
    println!("|---|--:|--:|--:|--:|");
    for port_name in ["tcp", "http"] {
        let [few, many] = measure(port_name, count)?;
        if many > few * MAX_RATIO {
            return Err(format!("a connection costs {:.2} times as much", many / few).into());
        }
    }
    Ok(())
}

/// The bytes that each connection adds, at a tenth of `count` and at all of it.
fn measure(port_name: &str, count: usize) -> Result<[f64; 2]> {
    let mut cluster = Cluster::new(KubeProxy::Iptables)?;
    let backend = cluster.pod("default/app")?;
    let pods = (0..count.div_ceil(PER_POD)).map(|n| cluster.pod(&format!("shop/p{n}")));
    let pods = pods.collect::<Result<Vec<_>>>()?;
    let service = Service::new("app", (CLUSTER_IP, PORT), [&backend]);
    cluster.services.push(Service { port_name: port_name.into(), ..service });
    cluster.publish()?;
    let rhumb = Command::new(env!("CARGO_BIN_EXE_rhumb"));
    let agent = Agent::start(
        rhumb,
        &cluster,
        &pods.iter().collect::<Vec<_>>(),
        &["--workers=1", "--proxied-ports=1-65535"],
    )?;
    let listener = backend.run(|| TcpListener::bind(("0.0.0.0", PORT)))?;

    // HTTP clients share pooled connections, so there a thread answers whichever are made.
    let accepting = listener.try_clone()?;
    let is_http = port_name == "http";
    if is_http {
        std::thread::spawn(move || {
            for server in accepting.incoming().flatten() {
                std::thread::spawn(move || while answer(&server).is_ok() {});
            }
        });
    } else {
        socket2::SockRef::from(&listener).set_read_timeout(Some(Duration::from_secs(30)))?;
    }
    let accept =
        |n| listener.accept().map_err(|error| format!("connection {n}: {error}\n{}", agent.log()));
    let exchange = |(client, server): &(TcpStream, Option<TcpStream>)| -> Result<()> {
        (&mut &*client).write_all(REQUEST)?;
        server.as_ref().map_or(Ok(()), answer)?;
        expect(client, REPLY)
    };
    let mut held = Vec::new();
    let mut grow = |to: usize| -> Result<u64> {
        for n in held.len()..to {
            let client = pods[n % pods.len()].connect((CLUSTER_IP, PORT))?;
            held.push((client, if is_http { None } else { Some(accept(n)?.0) }));
            exchange(&held[n])?;
        }
        agent.process.resident()
    };
    // The first connections also pay for code and buffers that all share.
    let first = count / 500;
    let (base, mut each) = (grow(first)?, [0.0; 2]);
    for (each, count) in each.iter_mut().zip([count / 10, count]) {
        let resident = grow(count)?;
        *each = resident.saturating_sub(base) as f64 / (count - first) as f64;
        let (descriptors, mebibytes) =
            (agent.process.descriptors()?.len(), resident as f64 / 1048576.0);
        println!("| {port_name} | {count} | {descriptors} | {mebibytes:.1} | {each:.0} |");
    }
    // Held means that every one still works.
    std::thread::sleep(IDLE);
    let lost = held.iter().filter(|pair| exchange(pair).is_err()).count();
    if lost > 0 {
        return Err(format!("{lost} of {count} connections were lost while idle").into());
    }
    Ok(each)
}

fn answer(mut server: &TcpStream) -> Result<()> {
    expect(server, REQUEST)?;
    Ok(server.write_all(REPLY)?)
}

fn expect(mut from: &TcpStream, bytes: &[u8]) -> Result<()> {
    let mut got = vec![0; bytes.len()];
    from.read_exact(&mut got)?;
    if got == bytes { Ok(()) } else { Err("a connection carried the wrong bytes".into()) }
}
