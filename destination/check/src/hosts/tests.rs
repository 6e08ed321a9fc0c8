//! Each format of host list, as people really save it.

use proptest::{prelude::*, test_runner::RngSeed};

use super::{
    file::parse,
    host::{Host, short},
};

/// Each host as `label=range:ports`, with `!` after a label that is a whole name.
fn read(bytes: impl AsRef<[u8]>) -> Result<String, String> {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("h");
    std::fs::write(&path, bytes).unwrap();
    let hosts = Host::read(&path).map_err(|e| format!("{}: {}", e.line.unwrap_or(0), e.cause))?;
    let show = |host: &Host| {
        let ports: String = host.ports.iter().map(|port| format!(":{port}")).collect();
        let (label, mark) =
            (host.label.as_deref().unwrap_or(""), host.name.as_ref().map_or("", |_| "!"));
        format!("{label}{mark}={}{ports}", host.range.map(short).unwrap_or_default())
    };
    Ok(hosts.iter().map(show).collect::<Vec<_>>().join(" "))
}

const FORMATS: [&str; 12] = [
    "header-hostrecord,fqdn*,addresses,ipv6_addresses\nheader-mxrecord,mx*\nhostrecord,bar.onprem,10.0.121.215,\nmxrecord,mail.onprem\nheader-arecord,address*,fqdn*\narecord,10.0.121.216,db.onprem\n",
    "Name,Status,Role,IP Address\nbar.onprem,Active,Server,10.0.121.215/24\nPatch panel 1,Active,Cabling,\nPDU #2 (rack 4),Active,Network,\nSwitch Fl.2,Active,Cabling,\ndb.onprem,Active,Network,10.0.121.216/24\n",
    "host,ip\nbar.onprem,10.0.121.215\n\nAddress,Site,FQDN\n10.0.121.216,Oslo,db.onprem\n",
    "10.0.121.215 bar.onprem bar\n10.0.121.216\tdb.onprem # the database\n",
    "Our hosts, as of 25.12.2026\n\n- Bar.OnPrem.  10.0.121.215\n- db.onprem  10.0.121.216\n",
    "Name       IPAddress\n----       ---------\nbar.onprem 10.0.121.215\ndb.onprem  10.0.121.216\n",
    "Gateway,Host name,IP address,Notes\n10.0.121.1,bar.onprem,10.0.121.215,\"see wiki.corp,\nor 10.9.9.9\"\n,db.onprem,10.0.121.216/24,\n",
    "sep=;\nHosts in 10.0.0.0/8;;\n;;\n IP ; FQDN ;Owner\n 10.0.121.215 ; BAR.onprem ;x\n;;\nIP;FQDN;Owner\n10.0.121.216;db.onprem\n",
    "Rechner\tNetzadresse\nbar.onprem\t10.0.121.215\ndb.onprem\t10.0.121.216\n",
    "Name\tType\tData\nbar.onprem\tHost (A)\t10.0.121.215\nwww\tAlias (CNAME)\tbar.onprem.\ndb.onprem\tHost (A)\t10.0.121.216\n",
    "$ORIGIN onprem.\n$TTL 1h\n@ IN SOA ns a ( 1 ; 10.9.9.9\n 2 3 4 5 )\nbar IN TXT \"a ; ( b\"\n  300 in a 10.0.121.215\nwww CNAME bar\ndb [AGE:1] 60 A 10.0.121.216 ; old\n",
    "; <<>> DiG <<>> axfr\nonprem. 60 IN SOA a. b. 1 2 3 4 5\nbar.onprem. 60 IN A 10.0.121.215\ndb 60 IN A 10.0.121.216\n",
];

#[test]
fn every_format_gives_the_same_hosts_however_it_was_saved() {
    for text in FORMATS {
        let windows = text.replace('\n', "\r\n");
        let utf16 =
            format!("\u{feff}{windows}").encode_utf16().flat_map(u16::to_le_bytes).collect();
        let saved: [Vec<u8>; 7] = [
            text.into(),
            format!("\u{feff}{windows}").into(),
            utf16,
            text.replace('\n', "\r").into(),
            text.to_uppercase().into(),
            format!("\n\n{}", text.trim_end()).into(),
            [b"# caf\xe9\n", text.as_bytes()].concat(),
        ];
        for (i, bytes) in saved.iter().enumerate() {
            let wanted = "bar.onprem!=10.0.121.215 db.onprem!=10.0.121.216";
            assert_eq!(read(bytes).as_deref(), Ok(wanted), "form {i} of {text}");
        }
    }
}

#[test]
fn ports_ranges_and_urls_are_understood() {
    for (text, wanted) in [
        ("bar.onprem:443\nhttps://u@db.onprem/a\nshort", "bar.onprem!=:443 db.onprem!=:443 short="),
        ("10.0.1.0/24, 10.0.2.4-10.0.2.6", "=10.0.1.0/24 =10.0.2.4/31 =10.0.2.6"),
        (
            "[fd00::a]:53/udp\nFD00::B\nfe80::1%lo0 localhost",
            "=fd00::a:53/udp =fd00::b localhost=fe80::1",
        ),
        ("Host\nbar.onprem\n10.0.0.7 old", "bar.onprem!= old=10.0.0.7"),
        (
            "host,ip,port,protocol\na.b,n/a,\"53, 80-90\",UDP\nOld DB,10.0.0.7,any,",
            "a.b!=:53/udp:80-90/udp Old DB=10.0.0.7",
        ),
        ("Server,Primary IP,Subnet\na.b,10.0.0.7,10.0.0.0/24", "a.b!=10.0.0.7"),
        ("host,addresses\na.b,\"10.9.0.2,10.0.0.7\"", "a.b!=10.9.0.2 a.b!=10.0.0.7"),
        ("host,wo\na.b,\"10.9.0.2,10.0.0.7\"", "a.b!=10.9.0.2 a.b!=10.0.0.7"),
        (
            r#"{"count": 2, "results": [{"id": 1, "url": "https://netbox.corp/1", "family": {"value": 4}, "address": "10.0.0.7/24", "dns_name": "a.b"}]}"#,
            "a.b!=10.0.0.7",
        ),
        (
            r#"[{"name": "Patch panel 1", "primary_ip": null}, {"name": "a.b", "primary_ip4": {"id": 7, "address": "10.0.0.7/24"}}]"#,
            "a.b!=10.0.0.7",
        ),
        (r#"["a.b", "10.0.0.7"]"#, "a.b!= =10.0.0.7"),
        ("Server,Wo\na.b,10.0.0.7", "a.b!=10.0.0.7"),
        ("a.b A 10.0.0.7\n@ A 10.0.0.8", "a.b=10.0.0.7 =10.0.0.8"),
        ("$ORIGIN c.\n*.a AAAA fd00::1", "a.c!=fd00::1"),
    ] {
        assert_eq!(read(text).as_deref(), Ok(wanted), "{text}");
    }
}

#[test]
fn every_column_of_addresses_counts() {
    for headings in [
        "Hostname,Management IP,Production IP",
        "Name,IP,VIP",
        "Host,IP Address,IP Address 2",
        "Host,ip1,BackupIP",
    ] {
        let got =
            read(format!("{headings},Gateway IP,IP notes\na.b,10.0.0.7,10.0.0.8,10.0.0.1,static"));
        assert_eq!(got.as_deref(), Ok("a.b!=10.0.0.7 a.b!=10.0.0.8"), "{headings}");
    }
    assert_eq!(read("IP Address,IP Address 2\n10.0.0.7,10.0.0.8").unwrap(), "=10.0.0.7 =10.0.0.8");
}

#[test]
fn a_range_in_several_words_or_cells_stays_whole() {
    for text in [
        "10.0.121.0 - 10.0.121.255",
        "10.0.121.0 \u{2013} 10.0.121.255",
        "10.0.121.0 to 10.0.121.255",
        "10.0.121.0 255.255.255.0",
        "10.0.121.0 netmask 255.255.255.0",
        "10.0.121.0/255.255.255.0",
        "10.0.121.0 /24",
        "Network,Mask\n10.0.121.0,255.255.255.0",
        "Network,Prefix\n10.0.121.0,24",
        "IP,Prefix\n10.0.121.0,/24",
        "IP,Prefix\n10.0.121.0,24",
        "Start IP,End IP\n10.0.121.0,10.0.121.255",
        "Range,Note\n10.0.121.0 \u{2013} 10.0.121.255,x",
    ] {
        assert_eq!(read(text).as_deref(), Ok("=10.0.121.0/24"), "{text}");
    }
    assert_eq!(read("IP,Subnet mask\n10.0.121.7,255.255.255.0").unwrap(), "=10.0.121.7");
}

#[test]
fn a_note_is_neither_a_name_nor_a_record() {
    for (text, wanted) in [
        ("10.0.0.7 contact j.smith see ticket", "contact=10.0.0.7"),
        ("10.0.0.7 a.b run by j.smith", "a.b!=10.0.0.7"),
        ("10.0.0.7 a a.b c c.d", "a.b!=10.0.0.7 c.d!=10.0.0.7"),
        ("Rack A 10.0.1.1\nRack B 10.0.1.2", "Rack=10.0.1.1 Rack=10.0.1.2"),
    ] {
        assert_eq!(read(text).map(|s| s.to_lowercase()), Ok(wanted.to_lowercase()), "{text}");
    }
}

#[test]
fn a_mistake_is_named_with_its_line() {
    for (text, wanted) in [
        ("10.0.121.2155 bar.onprem", "1: \"10.0.121.2155\" is not an address"),
        ("a.b\n\nbar.onprem 10.0.121", "3: \"10.0.121\" is not an address"),
        ("010.0.121.215", "1: \"010.0.121.215\" is not an address"),
        ("10.0.121.x", "1: \"10.0.121.x\" is not an address"),
        ("10.0.121.0/33", "1: \"10.0.121.0/33\" is not an address"),
        ("a.b:99999", "1: \"99999\" is not a port"),
        ("10.0.0.7 on\u{2013}prem.corp", "1: \"on\u{2013}prem.corp\" contains an en dash"),
        ("a.b\nand some more", "2: \"and some more\" has no address or host name"),
        ("host;ip\n\n\na.b;10.000.121.215", "4: \"10.000.121.215\" is not an address"),
        ("host,ip\na.b,100121215", "2: \"100121215\" is not an address"),
        ("host,ip,port\na.b,10.0.0.7,web", "2: \"web\" is not a port"),
        ("$TTL 1\na A 10.0.0", "2: \"10.0.0\" is not an address"),
        ("$TTL 1\n@ SOA a b ( 1\na A 10.0.0.7", "2: this record's ( is never closed"),
        ("a A 10.0.0.7\n$INCLUDE other", "2: $INCLUDE is not followed"),
        ("host,ip,note\na.b,10.0.0.7,\"old\nc.d,10.0.0.8,", "2: a cell's opening \" is never"),
        ("host,ip,note\na.b,10.0.0.7,\"old\nc.d,10.0.0.8,\"new\"", "2: a cell's opening"),
        ("Name,IP,VIP\na.b,10.0.0.7,10.0.0.888", "2: \"10.0.0.888\" is not an address"),
        ("10.0.121.1 - 250", "1: \"10.0.121.1-250\" is not an address"),
        ("10.0.121.0 255.0.255.0", "1: \"255.0.255.0\" is not a mask"),
        ("Network,Mask\n10.0.121.0,wide", "2: \"10.0.121.0/wide\" is not an address"),
        ("Start IP,End IP\n10.0.0.9,10.0.0.1", "2: \"10.0.0.9-10.0.0.1\" is not an address"),
        ("{\"results\": [\n{\"address\": 10.0", "2: this is JSON, and is not valid"),
        ("{\"detail\": \"no token\"}", "0: this is JSON with no field"),
        ("PK\x03\x04", "0: this is a workbook"),
        ("# nothing\n", "0: there is no address"),
    ] {
        let error = read(text).unwrap_err();
        assert!(error.starts_with(wanted), "{text}: {error}");
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn a_damaged_file_gives_hosts_or_one_of_its_own_lines(
        format in 0..FORMATS.len(),
        edits in prop::collection::vec((any::<prop::sample::Index>(), prop::sample::select(&['"', '(', '\n', ';', ':', '/', '-', 'é', ' ', '$'][..])), 1..6),
    ) {
        let mut text: Vec<char> = FORMATS[format].chars().collect();
        for (at, character) in edits {
            *at.get_mut(&mut text) = character;
        }
        let text = String::from_iter(text);
        let lines: Vec<_> = match parse(&text) {
            Ok((found, _)) => found.into_iter().map(|(line, _)| line).collect(),
            Err((line, _)) => vec![line],
        };
        prop_assert!(lines.iter().all(|line| (1..=text.lines().count()).contains(line)));
    }
}

#[test]
fn a_row_with_a_word_that_could_be_a_heading_is_still_data() {
    let text = "host,ip,family\nprinter,,IPv4\nweb,\"10.9.0.2,10.9.0.3\",IPv4\nbar.onprem,10.0.121.215,IPv4\n";
    assert_eq!(read(text).unwrap(), "printer= web=10.9.0.2 web=10.9.0.3 bar.onprem!=10.0.121.215");
}

#[test]
fn a_line_or_value_past_the_limit_is_refused_and_a_long_line_of_json_is_not() {
    let many = "10.1.0.1 ".repeat(200_000);
    assert_eq!(
        read(format!("10.1.0.2\n{many}")),
        Err("2: the line is over 1 MiB; put each host on a line of its own".into())
    );
    for json in [format!(r#"["{many}"]"#), format!(r#"[{{"address": "{many}"}}]"#)] {
        assert_eq!(read(json), Err("1: in this JSON, a value is over 1 MiB".into()));
    }
    let padded = format!(r#"[{}"10.1.0.2"]"#, "{},  ".repeat(300_000));
    assert_eq!(read(padded).as_deref(), Ok("=10.1.0.2"));
}
