"""The names of well-known secrets, which stay out of a shared folder. `*` stands for any text."""

_NAMES = """
    .env* *.env .ssh .gnupg .aws .azure .kube .docker .oci gcloud .password-store .git-credentials .netrc
    _netrc .npmrc .pypirc .pgpass .my.cnf .htpasswd .vault-token .s3cfg .boto .dockercfg kubeconfig id_rsa*
    id_dsa* id_ecdsa* id_ed25519* *.pem *.key *.p12 *.pfx *.ppk *.jks *.keystore *.kdbx *.tfstate
    *.tfstate.backup credentials credentials.json credentials.toml credentials.csv *_credentials.json
    *_accesskeys.csv client_secret*.json service[-_]account*.json secrets.json secrets.toml secrets.yaml
    secrets.yml pip.conf pip.ini .bash_history .zsh_history
"""
SECRET_NAMES = _NAMES.split()
# Among them, the names of files that only show what to fill in.
_EXAMPLES = ("example", "sample", "template", "tmpl", "tpl")
TEMPLATE_NAMES = [
    *(f".env*[._-]{word}" for word in (*_EXAMPLES, "dist", "defaults", "schema")),
    *(name for word in _EXAMPLES for name in (f"{word}.env", f"*[._-]{word}.env", f"*.{word}.json")),
]
