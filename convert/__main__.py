from jax_slowfast.convert import main

from jax_slowfast.commands import shell

shell.leave(main())
