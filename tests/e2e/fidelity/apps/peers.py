"""An HTTP/2 server and client that say what each has learnt from the other."""

import socket
import sys

import h2.config
import h2.connection
import h2.events as events
import h2.settings
from h2.settings import SettingCodes

REQUEST = [(":scheme", "http"), (":authority", "app"), (":path", "/")]


def start(sock, is_client, settings):
    peer = h2.connection.H2Connection(h2.config.H2Configuration(is_client, "utf-8"))
    peer.local_settings = h2.settings.Settings(is_client, settings)
    peer.initiate_connection()
    sock.settimeout(20)
    return peer


def hear(sock, peer):
    while True:
        sock.sendall(peer.data_to_send())
        data = sock.recv(65536)
        if not data:
            return
        yield from peer.receive_data(data)


def serve(port):
    sock, _ = socket.create_server(("", int(port))).accept()
    peer = start(sock, False, {SettingCodes.MAX_HEADER_LIST_SIZE: 5000, SettingCodes.ENABLE_CONNECT_PROTOCOL: 1})
    for event in hear(sock, peer):
        if isinstance(event, events.RequestReceived):
            protocol = dict(event.headers).get(":protocol", "none")
            if protocol == "none" and peer.remote_settings.enable_push:
                pushed = peer.get_next_available_stream_id()
                peer.push_stream(event.stream_id, pushed, [(":method", "GET")] + REQUEST)
                peer.send_headers(pushed, [(":status", "200")])
                peer.send_data(pushed, b"pushed", end_stream=True)
            peer.send_headers(event.stream_id, [(":status", "200")])
            limit = peer.remote_settings.max_header_list_size
            peer.send_data(event.stream_id, f"protocol {protocol}, limit {limit}".encode(), end_stream=True)


def call(host, port):
    sock = socket.create_connection((host, int(port)))
    peer = start(sock, True, {SettingCodes.MAX_HEADER_LIST_SIZE: 7000, SettingCodes.ENABLE_PUSH: 1})
    learnt = set()
    for event in hear(sock, peer):
        if isinstance(event, events.RemoteSettingsChanged):
            theirs = peer.remote_settings
            learnt.add(f"limit {theirs.max_header_list_size}, connect {theirs.enable_connect_protocol}")
            peer.send_headers(1, [(":method", "GET")] + REQUEST, end_stream=True)
            peer.send_headers(3, [(":method", "CONNECT"), (":protocol", "websocket")] + REQUEST)
        elif isinstance(event, events.DataReceived):
            learnt.add(event.data.decode())
        if len(learnt) == 4 or isinstance(event, (events.StreamReset, events.ConnectionTerminated)):
            break
    print("\n".join(sorted(learnt)))


{"serve": serve, "call": call}[sys.argv[1]](*sys.argv[2:])
