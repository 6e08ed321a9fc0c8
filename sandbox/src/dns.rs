//! A nameserver with a few fixed names, and a client for it.
//!
//! It stands in for the cluster's DNS, and for the company's.

use std::{
    net::{IpAddr, SocketAddr, UdpSocket},
    thread,
    time::Duration,
};

use hickory_proto::{
    op::{Message, Query},
    rr::{Name, RData, Record, RecordType},
};

use crate::{Host, Result};

impl Host {
    /// Answers for these names on port 53 of its IPv4 address, for as long as the process lives.
    pub fn serve_names(&self, names: &'static [(&'static str, [u8; 4])]) -> Result<()> {
        let socket = self.run(|| UdpSocket::bind((self.addresses[0], 53)))?;
        let answer = move || -> Result<()> {
            let mut query = [0; 512];
            let (length, client) = socket.recv_from(&mut query)?;
            let mut reply = Message::from_vec(&query[..length])?.into_response();
            let asked = reply.queries.first().ok_or("no question")?.name.clone();
            let known =
                names.iter().filter(|(name, _)| asked.to_ascii().trim_end_matches('.') == *name);
            reply.answers.extend(known.map(|(_, address)| {
                Record::from_rdata(asked.clone(), 30, IpAddr::from(*address).into())
            }));
            socket.send_to(&reply.to_vec()?, client)?;
            Ok(())
        };
        thread::spawn(move || {
            loop {
                let _ = answer();
            }
        });
        Ok(())
    }

    /// Asks a nameserver for a name's IPv4 address.
    pub fn look_up(&self, name: &str, nameserver: &Self) -> Result<IpAddr> {
        let socket = self.run(|| UdpSocket::bind("0.0.0.0:0"))?;
        socket.set_read_timeout(Some(Duration::from_secs(5)))?;
        socket.connect(SocketAddr::new(nameserver.addresses[0], 53))?;
        let mut query = Message::query();
        query.add_query(Query::query(Name::from_ascii(format!("{name}."))?, RecordType::A));
        socket.send(&query.to_vec()?)?;
        let mut reply = [0; 512];
        let length = socket.recv(&mut reply)?;
        let first =
            Message::from_vec(&reply[..length])?.answers.first().map(|record| record.data.clone());
        Ok(first.as_ref().and_then(RData::ip_addr).ok_or(format!("{name} has no address"))?)
    }
}
