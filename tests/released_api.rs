//! Uses every public Rust name of release 0.1.0, so that none can go away unnoticed.
//!
//! The compiler does the checking, and no function here is called. The patterns are exhaustive, since a
//! new field or variant also breaks a program that was written against the release. Add the names of a
//! later release to these, and remove none.

#![allow(deprecated, unused_imports, reason = "the released names are only named")]
#![expect(dead_code, reason = "the compiler does the checking")]

/// Names a crate's types, functions and constants.
macro_rules! items {
    ($($($segment:ident)::+),*) => { $(use r::$($segment)::+ as _;)* };
}

/// Names a type's methods and constants.
macro_rules! members {
    ($type:ty: $($member:ident),*) => { $(let _ = <$type>::$member;)* };
}

/// Matches a struct, field by field.
macro_rules! fields {
    ($pattern:pat) => {
        let $pattern = any();
    };
}

/// Matches every variant of an enum.
macro_rules! variants {
    ($type:path: $($variant:ident $(($($item:tt),*))? $({ $($field:ident: _),* })?),*) => {{
        use $type as Enum;
        match any::<Enum>() { $(Enum::$variant $(($($item),*))? $({ $($field: _),* })? => {})* }
    }};
}

/// Stands for a value of any type.
fn any<T>() -> T {
    unreachable!("no function here is called")
}

fn policy() {
    use rhumb_policy as r;
    items!(
        Allow,
        AuthorizationSpec,
        Cidr,
        CidrError,
        Domain,
        Enforcement,
        Exclusion,
        FieldError,
        Identity,
        IpSet,
        Labels,
        MasqueradeConfig,
        MtlsMode,
        Operator,
        OutboundSpec,
        PortRange,
        PortSet,
        Requirement,
        Selector,
        lookalike
    );
    fields!(r::Allow { service_accounts: _, namespaces: _, cidrs: _ });
    members!(r::Allow: matches);
    fields!(r::AuthorizationSpec { pod_selector: _, ports: _, allow: _, mode: _ });
    members!(r::AuthorizationSpec: validate, covers);
    variants!(r::CidrError: Blank, Lookalike { text: _, character: _ }, Address(_), Length { text: _,
        max: _ }, HostBits(_), Mapped(_));
    members!(r::Domain: prefix_of, covers, as_str);
    variants!(r::Enforcement: Enforce, Audit);
    fields!(r::Exclusion { cidr: _, except: _ });
    members!(r::Exclusion: contains, addresses);
    fields!(r::FieldError { path: _, cause: _ });
    members!(r::Identity: new, from_uri, uri, namespace, service_account);
    members!(r::IpSet: is_empty, contains, ranges, cidrs, union, intersection, without);
    let _ = || r::MasqueradeConfig::merge([]);
    members!(r::MasqueradeConfig: destinations);
    variants!(r::MtlsMode: Off, Permissive, Strict);
    variants!(r::Operator: In, NotIn, Exists, DoesNotExist);
    fields!(r::OutboundSpec {
        namespace_selector: _,
        pod_selector: _,
        exclude: _,
        external_domains: _,
        shadow_all_services: _,
        keep_pod_address: _,
        cloak: _
    });
    members!(r::OutboundSpec: validate, selects_all, reaches, excluded);
    members!(r::PortRange: new, ports);
    let _ = || r::PortSet::read("", |_| None);
    members!(r::PortSet: EMPTY, is_empty, contains, ranges);
    fields!(r::Requirement { key: _, operator: _, values: _ });
    fields!(r::Selector { match_labels: _, match_expressions: _ });
    let _ = || r::Selector::matches(any(), |_| None);
    members!(r::Selector: validate, is_empty);
}

fn destination() {
    use rhumb_destination as r;
    items!(
        AliasError,
        AliasPrefixes,
        AliasRange,
        Annotations,
        Answer,
        AppProtocol,
        Authority,
        Authorization,
        Backend,
        Caller,
        Chain,
        Change,
        Class,
        Collision,
        Config,
        Decision,
        ExplainError,
        Explanation,
        Feed,
        Hints,
        Inbound,
        IssuerError,
        IssuerSource,
        Key,
        Kind,
        Membership,
        Name,
        Namespace,
        Node,
        Object,
        Overrides,
        Path,
        Place,
        PlaintextRule,
        Pod,
        PodDetails,
        PodReport,
        Policy,
        Problem,
        Protocol,
        Question,
        Reason,
        Refusal,
        Reports,
        Resolver,
        Rewritten,
        Rule,
        Service,
        ServiceCidr,
        ServicePort,
        Settings,
        SignError,
        Signer,
        Slice,
        SliceEndpoint,
        SlicePort,
        Snapshot,
        Steward,
        Stub,
        Subject,
        Target,
        Told,
        Trust,
        Uid,
        UnknownPod,
        Update,
        Verdict,
        check::Breaks,
        check::Collision,
        check::Finding,
        check::Host,
        check::Level,
        check::Method,
        check::ProxyMode,
        check::Report,
        check::Reservation,
        check::ReserveError,
        check::Scope,
        check::Survey,
        check::check,
        check::counted,
        check::reserve,
        check::yaml,
        classify,
        cluster::Access,
        cluster::AgentPod,
        cluster::Api,
        cluster::Error,
        cluster::Options,
        cluster::Placement,
        cluster::crd,
        cluster::follow,
        explain,
        failure,
        grpc::Guard,
        grpc::Hub,
        grpc::Link,
        grpc::LinkError,
        grpc::ServeError,
        grpc::serve,
        manifests::Error,
        manifests::follow,
        manifests::load,
        masquerade::Masquerade,
        masquerade::Source,
        masquerade::attach
    );
    variants!(r::AliasError: TooSmall { prefix: _, range: _ }, Ambiguous(_, _, _), InUse { prefix: _,
        user: _ });
    fields!(r::AliasPrefixes { external: _, service: _ });
    fields!(r::AliasRange { real: _, external: _, service: _ });
    members!(r::AliasRange: cluster_ip, external_alias, service_alias);
    fields!(r::Answer { name: _, chain: _, addresses: _, is_truncated: _, fault: _ });
    members!(r::Answer: read);
    variants!(r::AppProtocol: Unknown, Http, Opaque);
    members!(r::Authority: new, attach);
    fields!(r::Authorization { name: _, spec: _ });
    fields!(r::Backend { address: _, uid: _ });
    fields!(r::Caller { pod: _, node: _ });
    fields!(r::Chain { certificates: _, expires: _ });
    variants!(r::Change: Put(_), Delete(_));
    variants!(r::Class: Service, Endpoint, External);
    fields!(r::Collision { name: _, address: _, service: _ });
    fields!(r::Config { settings: _, service_ranges: _, aliases: _, policies: _, problems: _ });
    members!(r::Config: resolve, policies_for, pod_ranges, aliases_of);
    variants!(r::Decision: Allowed, Audited(_), Refused(_));
    variants!(r::ExplainError: Pod(_), Unresolved(_), NoSuchName(_), Unsure(_));
    fields!(r::Explanation {
        target: _,
        protocol: _,
        address: _,
        class: _,
        reason: _,
        path: _,
        service: _,
        pod: _,
        rule: _,
        shadows: _,
        service_alias: _,
        endpoints: _,
        notes: _,
        name: _,
        dns: _,
        client_identity: _,
        server_identities: _,
        encryption: _,
        encryption_reason: _,
        authorization: _,
        authorization_reason: _
    });
    members!(r::Explanation: service, pod, rule, shadows, service_alias, name, dns, client_identity,
        encryption, encryption_reason, authorization, authorization_reason);
    fields!(r::Feed { updates: _, reports: _, signer: _ });
    members!(r::Feed: without_reports);
    fields!(r::Hints { zones: _, nodes: _ });
    fields!(r::Inbound { mode: _, plaintext_ports: _, policies: _, node_addresses: _ });
    members!(r::Inbound: authorize, plaintext_rules);
    variants!(r::IssuerError: Bad { origin: _, cause: _ }, Api(_), Make(_), Start(_));
    variants!(r::IssuerSource: Folder { folder: _, bundle: _ }, Secret { access: _, service: _,
        bundle: _ }, Throwaway);
    fields!(r::Key { kind: _, name: _ });
    variants!(r::Kind: Service, EndpointSlice, Pod, Node, Namespace, ServiceCIDR, OutboundPolicy,
        AuthorizationPolicy);
    variants!(r::Membership: Out, Observe, Enrolled);
    members!(r::Membership: status);
    members!(r::Name: new, as_str, namespace, local);
    fields!(r::Namespace { name: _, labels: _, annotations: _ });
    members!(r::Namespace: membership);
    fields!(r::Node { name: _, zone: _, addresses: _, pod_cidrs: _ });
    variants!(r::Object: Service(_), Slice(_), Pod(_), Node(_), Namespace(_), ServiceCidr(_),
        Policy(_), Authorization(_));
    members!(r::Object: key);
    fields!(r::Overrides {
        skip_outbound_ports: _,
        opaque_ports: _,
        plaintext_ports: _,
        mtls: _,
        faults: _
    });
    variants!(r::Path: Balanced, KubeProxy, PastKubeProxy, AsDialled, Sidecar, Refused);
    fields!(r::Place { node: _, zone: _, hints: _ });
    fields!(r::PlaintextRule { ports: _, allowed: _, otherwise: _ });
    fields!(r::Pod {
        name: _,
        uid: _,
        addresses: _,
        terminating: _,
        identity: _,
        accepts_mtls: _,
        annotations: _,
        details: _
    });
    fields!(r::PodDetails {
        node: _,
        labels: _,
        finished: _,
        host_network: _,
        sidecar: _,
        status: _
    });
    fields!(r::PodReport { name: _, uid: _, status: _, identity: _ });
    fields!(r::Policy { name: _, spec: _ });
    members!(r::Policy: origin);
    variants!(r::Problem: ShadowsAll { policy: _, range: _ }, Aliases(_), RangeUnknown,
        Masquerade(_));
    variants!(r::Protocol: Tcp, Udp, Sctp);
    variants!(r::Question: Forward, Mapped(_), Answered(_));
    variants!(r::Reason: ExternalAlias, ServiceAlias, ClusterService, PodAddress, Excluded,
        ClusterIp, Unmatched);
    members!(r::Reason: class);
    variants!(r::Refusal: Strict, Policy(_));
    fields!(r::Reports { pods: _, collisions: _ });
    fields!(r::Resolver { snapshot: _, config: _, pod: _ });
    members!(r::Resolver: question, unmap, rewrite, judge);
    fields!(r::Rewritten { aliased: _, unsure: _, collisions: _ });
    fields!(r::Rule { policy: _, exclusion: _ });
    fields!(r::Service {
        name: _,
        cluster_ips: _,
        ports: _,
        steward: _,
        affinity: _,
        node_local: _,
        selector: _,
        annotations: _
    });
    members!(r::Service: port);
    fields!(r::ServiceCidr { name: _, cidrs: _ });
    fields!(r::ServicePort { name: _, number: _, protocol: _, app: _ });
    fields!(r::Settings {
        disabled: _,
        mtls: _,
        trust_domain: _,
        trust: _,
        external_domains: _,
        cluster_domain: _,
        locality_domain: _,
        masquerade: _,
        exclude: _,
        service_cidrs: _,
        cluster_networks: _,
        alias_prefixes: _,
        shadow_all_services: _,
        keep_pod_address: _,
        cloak: _
    });
    variants!(r::SignError: NoIssuer, Refused(_), Unavailable(_));
    members!(r::Signer: sign, register);
    fields!(r::Slice { name: _, service: _, ports: _, endpoints: _ });
    fields!(r::SliceEndpoint { address: _, uid: _, ready: _, draining: _, place: _ });
    fields!(r::SlicePort { name: _, number: _, protocol: _ });
    members!(r::Snapshot: membership, skipped_ports, app_protocol, is_opaque_at, path_to,
        shadowed_by, serves_cluster_dns, backends, mtls_mode, mtls_identity_at, mtls_peers, inbound,
        apply, get, objects, changes_to, service, pod, node, namespace, service_at, pod_at,
        services_in, pods_in, services, namespaces, nodes, policies, authorizations_in);
    variants!(r::Steward: Mesh, Cluster, OtherProxy);
    fields!(r::Stub { nameservers: _, search: _, ndots: _ });
    members!(r::Stub: cluster_first, candidates, query);
    variants!(r::Subject: Address(_), Name(_, _, _));
    members!(r::Subject: explain, explain_record);
    fields!(r::Target { address: _, protocol: _ });
    variants!(r::Told: Same, Alias(_), Unsure, Collision(_));
    fields!(r::Trust { roots: _, issuer: _ });
    fields!(r::Uid(_));
    variants!(r::Update: Changes { settings: _, changes: _ }, Age(_), Rejected(_), Fatal(_));
    fields!(r::Verdict { reason: _, path: _, address: _, service: _, pod: _, rule: _, shadows: _ });
    variants!(r::check::Breaks: Today, Linkerd, Later, Never);
    fields!(r::check::Finding { level: _, check: _, message: _, items: _, fix: _ });
    let _ = || r::check::Finding::new(any(), "", "");
    let _ = || r::check::Finding::about(any(), [""]);
    let _ = || r::check::Finding::fix(any(), "");
    let _ = || r::check::Host::resolve(any(), |_| any());
    members!(r::check::Host: read, parse);
    variants!(r::check::Level: Ok, Warn, Fail);
    variants!(r::check::Method: IpAddresses, Services);
    variants!(r::check::ProxyMode: Iptables, Nftables, Ipvs, Cilium);
    fields!(r::check::Report {
        service_ranges: _,
        kube_proxy_mode: _,
        findings: _,
        collisions: _,
        policy: _
    });
    members!(r::check::Report: count);
    fields!(r::check::Reservation { method: _, objects: _, addresses: _, warnings: _ });
    variants!(r::check::ReserveError: RangeUnknown, Blind(_), TooMany, Exhausts(_), NoIpAddresses,
        Linkerd);
    variants!(r::check::Scope: Everything, Addresses);
    members!(r::check::Survey: chart_arguments, agents_namespace, mentioned_hosts, read,
        has_service_cidrs);
    members!(r::cluster::Access: infer, named, at, api);
    fields!(r::cluster::AgentPod { name: _, node: _, .. });
    members!(r::cluster::Api: agents, placement, forward, certificate, survey, probe_service_ranges,
        is_uninstalling, uninstall);
    variants!(r::cluster::Error: NoCluster(_), Refused(_, _), Unreachable(_), Certificate(_));
    fields!(r::cluster::Options { settings: _, publish: _, impatient: _, watch_period: _ });
    members!(r::cluster::Options: new);
    fields!(r::cluster::Placement {
        node: _,
        dns_policy: _,
        nameservers: _,
        search: _,
        ndots: _,
        hosts: _
    });
    fields!(r::grpc::Guard { api: _, identity: _ });
    members!(r::grpc::Hub: signing_with, apply, is_synced, registry);
    members!(r::grpc::Link: new, classify, follow);
    variants!(r::grpc::LinkError: Input(_), Unresolved(_), Service(_), Unimplemented);
    fields!(r::manifests::Error { file: _, line: _, cause: _ });
    fields!(r::masquerade::Masquerade { destinations: _, fault: _ });
    members!(r::masquerade::Masquerade: read);
    variants!(r::masquerade::Source: Path(_), ConfigMaps(_, _));
}

fn capture() {
    use rhumb_capture as r;
    items!(
        Aliases,
        BASE_TABLE,
        BaseRules,
        Cloaked,
        DELIVERY_MARK,
        DELIVERY_TABLE,
        DnsRules,
        Error,
        Flow,
        FlowLog,
        Gate,
        INBOUND_TABLE,
        InboundRules,
        LiveRules,
        LogRules,
        MASQUERADE_TABLE,
        MUTUAL_DSCP,
        NODE_TABLE,
        Netns,
        NodeRules,
        PodGroup,
        Presence,
        REPLY_MARK,
        Removed,
        UPSTREAM_MARK,
        Unsupported,
        abandoned,
        accepting_table,
        can_cloak,
        can_set_window,
        cleanup,
        close_accepted,
        cni::Admission,
        cni::Arrival,
        cni::Installation,
        cni::Roster,
        cni::run_plugin,
        delivery_table,
        forget_closed,
        kube_proxy_uses_iptables,
        masquerade_table,
        netlink::Request,
        netlink::Socket,
        netlink::attribute,
        netlink::octets,
        nft::Action,
        nft::Chain,
        nft::Firewall,
        nft::Hook,
        nft::Match,
        nft::Port,
        nft::Ports,
        nft::Ranges,
        nft::Rule,
        nft::TCP,
        nft::Table,
        nft::UDP,
        restore,
        route_to_loopback
    );
    fields!(r::Aliases { real: _, external: _, service: _ });
    fields!(r::BaseRules {
        node: _,
        aliases: _,
        pinned: _,
        bypass: _,
        refused: _,
        refuse_lookups: _
    });
    members!(r::BaseRules: table);
    variants!(r::Cloaked: Only(_), All);
    fields!(r::DnsRules { udp: _, tcp: _, sidecar: _ });
    members!(r::DnsRules: name, table);
    variants!(r::Error: Open { path: _, cause: _ }, NotNetwork, Enter(_), Permission, NoOwnerFlag,
        Refused { table: _, cause: _ }, Read(_), Route(_), AgentRunning);
    fields!(r::Flow { is_inbound: _, protocol: _, source: _, destination: _ });
    members!(r::FlowLog: open, read);
    fields!(r::Gate { ports: _, allowed: _, enforced: _ });
    fields!(r::InboundRules { gates: _ });
    members!(r::InboundRules: table);
    fields!(r::LiveRules {
        id: _,
        aliases: _,
        balanced: _,
        passed: _,
        skipped: _,
        peers: _,
        listeners: _
    });
    members!(r::LiveRules: name, table);
    fields!(r::LogRules { id: _, gates: _, outbound: _ });
    members!(r::LogRules: table);
    let _ = || r::Netns::visit(any(), any(), || ());
    members!(r::Netns: open, current, id, is_at, settle, addresses, has_udp_sockets);
    fields!(r::NodeRules { aliases: _, groups: _, cloaked: _, gated: _, sets_window: _ });
    members!(r::NodeRules: table);
    fields!(r::PodGroup { pods: _, guarded: _, keep_address: _, cloak: _ });
    members!(r::Presence: announce, claim, has_company, is_superseded);
    fields!(r::Removed { table: _, netns: _ });
    variants!(r::Unsupported: Ipvs, CiliumSocketBalancing);
    members!(r::Unsupported: detect);
    variants!(r::cni::Admission: Start, Failed(_), Unknown);
    fields!(r::cni::Arrival { pod: _, uid: _, netns: _ });
    fields!(r::cni::Installation { binaries: _, configurations: _ });
    members!(r::cni::Installation: install, is_whole, write_roster, chain, uninstall, arrivals);
    fields!(r::cni::Roster { namespaces: _, pods: _ });
    let _ = || r::netlink::Request::message(any(), 0, 0, &[], |request| request);
    let _ = || r::netlink::Request::nested(any(), 0, |request| request);
    members!(r::netlink::Request: raw, bytes, text);
    members!(r::netlink::Socket: route, call);
    variants!(r::nft::Action: Accept, Drop, Refuse, Redirect(_), Take(_, _), Mark(_), Zone(_),
        SetWindow(_), Log(_), Translate(_), MoveTo(_), Disguise(_), Untrack(_), Deliver(_),
        Masquerade);
    fields!(r::nft::Chain { name: _, hook: _, priority: _, rules: _ });
    members!(r::nft::Chain: new);
    members!(r::nft::Firewall: open, defer, apply, repair, remove, tables, earlier_masquerades);
    variants!(r::nft::Hook: NatPrerouting, NatOutput, NatPostrouting, FilterForward, FilterInput,
        FilterOutput, FilterPostrouting, FilterPrerouting, RouteOutput);
    variants!(r::nft::Match: Protocol(_), Port(_), Ports(_), Local, FromLoopback, Opening, Dscp(_),
        Window(_), FlowMark(_), ReplyInZone(_), ForwardedAndMasqueraded, ToHost(_), NotLocal,
        MidStream, Mark(_), NotMark(_), Established, New, FirstAndUntranslated, To(_),
        OriginallyTo(_), FromSet(_), ToSet(_), ToPort(_), SeenIn(_), OneIn(_));
    fields!(r::nft::Port { address: _, protocol: _, port: _ });
    members!(r::nft::Port: host);
    fields!(r::nft::Rule(_, _));
    fields!(r::nft::Table { name: _, comment: _, owned: _, ranges: _, ports: _, chains: _ });
}

fn proxy() {
    use rhumb_proxy as r;
    items!(
        CONNECTION_LOG,
        Error,
        Options,
        check_agents,
        report::Decision,
        report::EndpointTraffic,
        report::Event,
        report::Explained,
        report::Finding,
        report::Lookup,
        report::PodStatus,
        report::Resolution,
        report::Source,
        report::Status,
        report::Traffic,
        run,
        serve_admin
    );
    variants!(r::Error: Kernel(_), Admin(_, _), AdminSocket(_, _), Cni(_, _), Start(_),
        Configuration(_), SourceStopped);
    fields!(r::Options {
        node: _,
        pods: _,
        netns_folder: _,
        cni: _,
        daemon_set: _,
        admin: _,
        admin_socket: _,
        connections_per_pod: _,
        workers: _,
        drain: _,
        refuse_lookups: _,
        alias_grace: _
    });
    fields!(r::report::Decision {
        from: _,
        observed: _,
        name: _,
        target: _,
        protocol: _,
        class: _,
        path: _,
        reason: _,
        service: _,
        pod: _,
        rule: _,
        shadows: _
    });
    fields!(r::report::EndpointTraffic {
        service: _,
        address: _,
        pod: _,
        calls: _,
        failures: _,
        timed: _,
        seconds_waited: _,
        in_flight: _,
        cost: _,
        ejected: _
    });
    variants!(r::report::Event: Flow(_), Lookup(_), Pulse { pods: _, lost: _ }, Unknown);
    fields!(r::report::Explained { explanation: _, source: _, resolution: _ });
    fields!(r::report::Finding { kind: _, message: _, pod: _, count: _ });
    fields!(r::report::Lookup {
        from: _,
        observed: _,
        name: _,
        address: _,
        alias: _,
        collides_with: _
    });
    fields!(r::report::PodStatus {
        name: _,
        status: _,
        captures_dns: _,
        identity: _,
        certificate_seconds_left: _
    });
    fields!(r::report::Resolution { nameserver: _, names: _, addresses: _ });
    fields!(r::report::Source { node: _, synced_seconds_ago: _, in_force: _ });
    fields!(r::report::Status {
        node: _,
        version: _,
        fault: _,
        synced_seconds_ago: _,
        disabled: _,
        services: _,
        policies: _,
        problems: _,
        repairs: _,
        decides_sources: _,
        earlier_masquerades: _,
        pods: _,
        collisions: _,
        findings: _,
        findings_left_out: _
    });
    fields!(r::report::Traffic { seconds: _, endpoints: _ });
}

fn sandbox() {
    use rhumb_sandbox as r;
    items!(
        Agent,
        Answer,
        CELLS,
        Cell,
        Cluster,
        EXCLUDED,
        Host,
        HttpClient,
        KubeProxy,
        Overlap,
        Process,
        Result,
        Server,
        Service,
        Transport,
        WEB,
        raise_descriptor_limit,
        seal,
        twin
    );
    fields!(r::Agent { process: _, admin: _, .. });
    members!(r::Agent: start, start_on, get, log);
    variants!(r::Answer: From(_, _), Refused, Dropped, Failed(_));
    fields!(r::Cell { what: _, address: _, port: _ });
    fields!(r::Cluster { node: _, onprem: _, services: _, scratch: _, .. });
    members!(r::Cluster: new, pod, second_node, manifests, publish, write_manifest);
    fields!(r::Host { name: _, addresses: _, .. });
    let _ = || r::Host::ask(any(), any(), r::WEB);
    let _ = || r::Host::connect(any(), r::WEB);
    let _ = || r::Host::http(any(), r::WEB);
    let _ = || r::Host::run(any(), || ());
    members!(r::Host: serve_names, look_up, sysctl, ephemeral_ports, path, spawn, output,
        add_address, ask_cells);
    members!(r::HttpClient: get);
    variants!(r::KubeProxy: Iptables, Nftables);
    fields!(r::Overlap { cluster: _, client: _, plain: _, web: _ });
    members!(r::Overlap: new);
    fields!(r::Process(_));
    members!(r::Process: cpu, resident, descriptors, terminate, kill);
    members!(r::Server: start, behave, take_requests, take_connections);
    fields!(r::Service { name: _, cluster_ip: _, port: _, port_name: _, endpoints: _, spec: _ });
    let _ = || r::Service::new("", r::WEB, []);
    variants!(r::Transport: Tcp, Udp);
}
