# From the default settings in OSF's source, July 2026.
name: Open Science Framework
sizes:
  total_bytes:
    level: required
    most: 50_000_000_000
    note: This is for a public project; a private one has 5 GB.
    page: https://github.com/CenterForOpenScience/osf.io/blob/d43a0f61a49f/website/settings/defaults.py
  file_bytes:
    level: required
    most: 5_000_000_000
    note: OSF Storage states it as 5 GB.
    page: https://github.com/CenterForOpenScience/osf.io/blob/d43a0f61a49f/addons/osfstorage/settings/defaults.py
