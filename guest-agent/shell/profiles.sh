# shellcheck shell=bash disable=SC1090,SC1091
# Reads the login files in their usual order. Between them it puts back the first PATH if /etc/profile has reset it.

aenv_path=$PATH
if [[ -r /etc/profile ]]; then . /etc/profile; fi
case :${PATH-}: in
*:"$aenv_path":*) ;;
# Debian's, which is so common that it is worth the short cut.
:/usr/local/bin:/usr/bin:/bin:/usr/local/games:/usr/games:) PATH=$aenv_path ;;
*) . /.aenv/path.sh ;;
esac
unset aenv_path

if [[ -r ~/.bash_profile ]]; then
    . ~/.bash_profile
elif [[ -r ~/.bash_login ]]; then
    . ~/.bash_login
elif [[ -r ~/.profile ]]; then
    . ~/.profile
fi
