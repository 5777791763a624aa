"""The options for s3:// sources, which are spelt as in the AWS command."""

from typing import Annotated, Any

import typer
import typer.core

_PAYER = "--request-payer"

NoSign = Annotated[bool, typer.Option("--no-sign-request", help="Read a public bucket with no credentials.")]
RequestPayer = Annotated[bool, typer.Option(_PAYER, help="Accept a requester-pays bucket's charges.")]


class Command(typer.core.TyperCommand):
    """--request-payer may have the value 'requester', and typer has no option whose value is optional."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        with_value = {opt for each in self.params if not getattr(each, "is_flag", True) for opt in each.opts}
        args, at = list(args), 0
        while at < len(args) and args[at] != "--" and (ctx.allow_interspersed_args or args[at][:1] == "-"):
            if args[at] == f"{_PAYER}=requester":
                args[at] = _PAYER
            elif args[at : at + 2] == [_PAYER, "requester"]:
                del args[at + 1]
            at += 2 if args[at] in with_value else 1
        return super().parse_args(ctx, args)
