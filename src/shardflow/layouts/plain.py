"""A model with no table: its names stay, and only the user's rules can split it."""

from dataclasses import replace

from shardflow.layouts.declaration import Declaration
from shardflow.layouts.layout import Layout, QuantisedSupport, Release, Table, spread
from shardflow.layouts.names import PRETRAINED, STAGED_RANK, STAGED_RANK_NAME, Naming
from shardflow.layouts.settings import Sidecars


def usage(release: Release) -> str:
    path = f"{release.folder}/{release.files[0]}"
    is_one_rank = release.tp * release.form.pp == 1
    if is_one_rank and len(release.files) > 1:
        return f"Load with shardflow.load({release.folder!r}), or part by part with safetensors."
    call = f"torch.load({path!r})" if release.format == "torch" else f"safetensors.torch.load_file({path!r})"
    return f"Load with {call}." if is_one_rank else f"Each rank loads its own file; rank 0: {call}."


PLAIN = Layout("plain", Naming(), usage, quantised=QuantisedSupport())


def declared_layout(declaration: Declaration, has_config: bool) -> Layout:
    """Beside a config, one rank gets the name that transformers looks for."""
    naming = PRETRAINED if has_config else Naming()
    layout = replace(
        PLAIN, name=declaration.name, naming=naming, declaration=declaration, sidecars=Sidecars()
    )
    if declaration.table is None:
        return layout
    table = Table(has_file=True, has_ep=True, stages=lambda layers, pp: spread(layers, pp, range(pp)))
    naming = Naming(staged=STAGED_RANK_NAME, patterns=(STAGED_RANK,))
    return replace(layout, naming=naming, table=table, sidecars=Sidecars(needs_config=True))
