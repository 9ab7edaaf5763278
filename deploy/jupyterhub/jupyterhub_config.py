"""One machine, where the members of the Unix group `camels-users` log in with their passwords.

Each server runs as its own user. So the lake, which belongs to another, is read-only, and results
are cached in the user's home folder.
"""

c = get_config()  # noqa: F821

# Put a web server with TLS in front of this address.
c.JupyterHub.bind_url = "http://127.0.0.1:8000"
c.PAMAuthenticator.allowed_groups = {"camels-users"}

c.Spawner.cmd = ["/srv/camels/venv/bin/jupyterhub-singleuser"]
c.Spawner.http_timeout = 120
# Over TCP, any user of the machine can listen to a kernel's output, dashboard links included.
c.Spawner.args = ["--KernelManager.transport=ipc"]
c.Spawner.environment = {
    "PATH": "/srv/camels/venv/bin:/usr/local/bin:/usr/bin:/bin",
    # A user's share of the machine, for threads and for `cl.cluster()`.
    "CAMELS_LAKE_THREADS": "4",
    "CAMELS_LAKE_MEMORY": "16GB",
}
